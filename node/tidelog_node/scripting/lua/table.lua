-- The `table` library. A loop that may be long runs in Lua, where its work is counted.

local native, sandbox = ...
local rawget, rawset, select, type = native.rawget, native.rawset, native.select, native.type
local concat, insert, remove, sort =
  native.table.concat, native.table.insert, native.table.remove, native.table.sort
local charge, charge_bytes, raise = sandbox.charge, sandbox.charge_bytes, sandbox.raise
local check_integer, check_type = sandbox.check_integer, sandbox.check_type
local check_writable, pairs = sandbox.check_writable, sandbox.globals.pairs

-- C moves at most this many items at a time.
local MAX_NATIVE_SHIFT = 65536

local library = {}

-- Concatenates a list of strings.
local function join_strings(parts, separator)
  local count = #parts
  local size_bytes = separator and #separator * count or 0
  for index = 1, count do size_bytes = size_bytes + #parts[index] end
  sandbox.reserve_string(size_bytes)
  if count <= MAX_NATIVE_SHIFT then return concat(parts, separator) end
  local groups = {}
  for first = 1, count, MAX_NATIVE_SHIFT do
    local last = first + MAX_NATIVE_SHIFT - 1
    groups[#groups + 1] = concat(parts, separator, first, last < count and last or count)
    charge(MAX_NATIVE_SHIFT)
  end
  return concat(groups, separator)
end

function library.concat(list, separator, first, last)
  check_type(list, 1, "concat", "table")
  separator = separator == nil and "" or sandbox.check_string(separator, 2, "concat")
  first, last = check_integer(first, 3, "concat", 1), check_integer(last, 4, "concat", #list)
  local parts = {}
  for index = first, last do
    local item = rawget(list, index)
    if type(item) ~= "string" then
      if type(item) ~= "number" then
        raise("invalid value (" .. type(item) .. ") at index " .. index .. " in table for 'concat'")
      end
      item = sandbox.format_number(item)
    end
    parts[index - first + 1] = item
  end
  return join_strings(parts, separator)
end

function library.insert(list, ...)
  check_writable(list, "insert")
  local argument_count = select("#", ...)
  if argument_count == 1 then return insert(list, ...) end
  if argument_count ~= 2 then raise("wrong number of arguments to 'insert'") end
  local position, value = ...
  position = check_integer(position, 2, "insert")
  local shift_count = #list + 1 - position
  if shift_count > 0 and shift_count <= MAX_NATIVE_SHIFT then
    charge(2 * shift_count)
    return insert(list, position, value)
  end
  for index = #list, position, -1 do rawset(list, index + 1, rawget(list, index)) end
  rawset(list, position, value)
end

function library.remove(list, position)
  check_writable(list, "remove")
  local length = #list
  position = check_integer(position, 2, "remove", length)
  if position < 1 or position > length then return end
  sandbox.check_store(length, nil)
  if length - position <= MAX_NATIVE_SHIFT then
    charge(2 * (length - position))
    return remove(list, position)
  end
  local value = rawget(list, position)
  for index = position, length - 1 do rawset(list, index, rawget(list, index + 1)) end
  rawset(list, length, nil)
  return value
end

local function is_less(left, right)
  if type(left) == "string" then charge_bytes(#left) end
  return left < right
end

function library.sort(list, compare)
  check_writable(list, "sort")
  if compare == nil then return sort(list, is_less) end
  check_type(compare, 2, "sort", "function")
  -- The wrapper counts the comparisons even if `compare` is a C function.
  sort(list, function(left, right) return (compare(left, right)) end)
end

function library.getn(list)
  check_type(list, 1, "getn", "table")
  return #list
end

function library.setn()
  raise("'setn' is obsolete")
end

function library.maxn(target)
  check_type(target, 1, "maxn", "table")
  local max_key = 0
  for key in pairs(target) do
    if type(key) == "number" and key > max_key then max_key = key end
  end
  return max_key
end

function library.foreach(target, visit)
  check_type(target, 1, "foreach", "table")
  check_type(visit, 2, "foreach", "function")
  for key, value in pairs(target) do
    local result = visit(key, value)
    if result ~= nil then return result end
  end
end

function library.foreachi(list, visit)
  check_type(list, 1, "foreachi", "table")
  check_type(visit, 2, "foreachi", "function")
  for index = 1, #list do
    local result = visit(index, rawget(list, index))
    if result ~= nil then return result end
  end
end

sandbox.join_strings = join_strings
sandbox.globals.table = sandbox.make_read_only(library)
