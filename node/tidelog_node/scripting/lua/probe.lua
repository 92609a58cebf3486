-- A script whose result reveals how this interpreter and its C library behave.

local results = {}

local function add(...)
  for index = 1, select("#", ...) do results[#results + 1] = tostring((select(index, ...))) end
end

-- Hashing and the growth of tables.
local keys = {[true] = 1, [0.5] = 2, [2 ^ 40] = 3, [("long key"):rep(20)] = 4}
for index = 1, 40 do
  keys["key" .. index], keys[index * 3], keys["key" .. index - 7] = index, index, nil
end
for key in pairs(keys) do add(key) end
add(#{1, nil, 3, nil, 5, nil, nil, 8})

-- The locale, and the conversion of numbers.
local high_bytes = "\128\160\201\233\255"
add(high_bytes:upper(), high_bytes:lower(), high_bytes:find("[%w%s%p%c]"), "a" < "B", "z" < "\233")
add(0.1, 1e15, 1e100, 5e-324, 1 / 0, 0 / 0, 1e22 % 0.3, ("%.20f %g"):format(0.1, 2.5e-5))
add(tonumber("1.5"), tonumber("0x1p4"), tonumber("inf"), tonumber("2.2250738585072011e-308"))

-- The limits of the interpreter.
local depth = 0
local function nest_protected_calls()
  depth = depth + 1
  pcall(nest_protected_calls)
end
local function recurse()
  depth = depth + 1
  return 1 + recurse()
end
nest_protected_calls()
add(depth, pcall(recurse))
add(depth, (pcall(unpack, {}, 1, 7997)), (pcall(unpack, {}, 1, 7998)))

-- The libraries, and the work that all of this has cost.
add(cjson.encode(cjson.decode('{"a": [1, "b"]}')), cmsgpack.pack({0.1}), struct.pack("f", 0.1))
add(bit.bxor(5, 3), ("ab "):rep(40):gsub("(%a+) *", "%1"))
add(os.clock())
return table.concat(results, " ")
