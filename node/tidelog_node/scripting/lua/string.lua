-- The `string` library, except for `format`.

local native, sandbox = ...
local select, type, unpack = native.select, native.type, native.unpack
local string = native.string
local byte, char, find, gsub, match, rep, sub =
  string.byte, string.char, string.find, string.gsub, string.match, string.rep, string.sub
local charge, charge_bytes, raise = sandbox.charge, sandbox.charge_bytes, sandbox.raise
local check_integer, check_string = sandbox.check_integer, sandbox.check_string
local create_search, find_match = sandbox.create_search, sandbox.find_match
local find_plain, join_strings = sandbox.find_plain, sandbox.join_strings
local try_charge_native_search = sandbox.try_charge_native_search

local CHUNK_BYTES = 65536
local MAX_NATIVE_REPLACEMENT_BYTES = 16
local MAX_BYTE_COUNT = 7997

local library = {}

-- Applies a C function that transforms each byte separately, to one chunk of `text` at a time.
local function map_chunks(text, transform, units_per_byte, is_reversed)
  if #text <= CHUNK_BYTES then
    charge(#text * units_per_byte)
    local result = transform(text)
    charge_bytes(#result)
    return result
  end
  local parts = {}
  for first = 1, #text, CHUNK_BYTES do
    local last = first + CHUNK_BYTES - 1
    charge(CHUNK_BYTES * units_per_byte)
    local chunk = is_reversed and sub(text, -last, -first) or sub(text, first, last)
    parts[#parts + 1] = transform(chunk)
  end
  return join_strings(parts)
end

for _, name in native.ipairs({"lower", "reverse", "upper"}) do
  library[name] = function(text)
    return map_chunks(check_string(text, 1, name), string[name], 1, name == "reverse")
  end
end

function library.len(text)
  return #check_string(text, 1, "len")
end

function library.sub(text, first, last)
  text = check_string(text, 1, "sub")
  local result = sub(text, check_integer(first, 2, "sub"), check_integer(last, 3, "sub", -1))
  charge_bytes(#result)
  return result
end

function library.byte(text, first, last)
  text, first = check_string(text, 1, "byte"), check_integer(first, 2, "byte", 1)
  if last == nil then return byte(text, first) end
  text = library.sub(text, first, check_integer(last, 3, "byte"))
  if #text > MAX_BYTE_COUNT then raise("stack overflow (string slice too long)") end
  charge(#text)
  return byte(text, 1, -1)
end

function library.char(...)
  local codes, count = {...}, select("#", ...)
  for index = 1, count do codes[index] = check_integer(codes[index], index, "char") end
  charge_bytes(count)
  return char(unpack(codes, 1, count))
end

function library.rep(text, count)
  text, count = check_string(text, 1, "rep"), check_integer(count, 2, "rep")
  if count <= 0 or text == "" then return "" end
  sandbox.reserve_string(#text * count)
  if #text * count <= CHUNK_BYTES then return rep(text, count) end
  -- Doubling copies whole blocks, where C's loop would copy single bytes.
  local result = ""
  while true do
    charge_bytes(#text)
    if count % 2 == 1 then result = result .. text end
    count = (count - count % 2) / 2
    if count == 0 then return result end
    text = text .. text
  end
end

-- Bytecode cannot be loaded, and would reveal the sandbox's own functions.
function library.dump()
  raise("unable to dump given function")
end

local function check_start_index(subject, index, function_name)
  index = check_integer(index, 3, function_name, 1)
  if index < 0 then index = index + #subject + 1 end
  return index < 1 and 1 or index > #subject and #subject + 1 or index
end

-- Returns the captures of a match, or else the whole match.
local function get_match_values(subject, first, last, ...)
  if not first then return nil end
  if ... then return ... end
  charge_bytes(last - first)
  return sub(subject, first, last)
end

function library.find(subject, pattern, index, is_plain)
  subject, pattern = check_string(subject, 1, "find"), check_string(pattern, 2, "find")
  index = check_start_index(subject, index, "find")
  if is_plain or sandbox.skip_run(pattern, 1, "^[^%^$*+?.([%%-]*") > #pattern then
    local first, last = find_plain(subject, pattern, index)
    if first then return first, last end
    return nil
  end
  if try_charge_native_search(pattern, #subject - index + 1) then
    return find(subject, pattern, index)
  end
  return find_match(create_search(subject, pattern), index)
end

function library.match(subject, pattern, index)
  subject, pattern = check_string(subject, 1, "match"), check_string(pattern, 2, "match")
  index = check_start_index(subject, index, "match")
  if try_charge_native_search(pattern, #subject - index + 1) then
    return match(subject, pattern, index)
  end
  return get_match_values(subject, find_match(create_search(subject, pattern), index))
end

function library.gmatch(subject, pattern)
  subject, pattern = check_string(subject, 1, "gmatch"), check_string(pattern, 2, "gmatch")
  -- In `gmatch`, a leading caret is not an anchor.
  local search = create_search(subject, sub(pattern, 1, 1) == "^" and "%" .. pattern or pattern)
  local index = 1
  local function advance(first, last, ...)
    if not first then return end
    index = (last < first and first or last) + 1
    return get_match_values(subject, first, last, ...)
  end
  return function() return advance(find_match(search, index)) end
end
library.gfind = library.gmatch

local function expand_template(template, whole_match, ...)
  local parts, index = {}, 1
  charge_bytes(#template)
  while true do
    local percent_index = find(template, "%", index, true)
    parts[#parts + 1] = sub(template, index, (percent_index or 0) - 1)
    if not percent_index then return join_strings(parts) end
    local code = byte(template, percent_index + 1) or 0
    local number, value = code - 48, char(code)
    if number == 0 then
      value = whole_match
    elseif number >= 1 and number <= 9 then
      if number > select("#", ...) then raise("invalid capture index") end
      value = check_string((select(number, ...)), 3, "gsub")
    end
    parts[#parts + 1], index = value, percent_index + 2
  end
end

local function compute_replacement(replacement, whole_match, ...)
  if type(replacement) == "string" then return expand_template(replacement, whole_match, ...) end
  local value
  if type(replacement) == "table" then value = replacement[...] else value = replacement(...) end
  if not value then return whole_match end
  if type(value) ~= "string" and type(value) ~= "number" then
    raise("invalid replacement value (a " .. type(value) .. ")")
  end
  return check_string(value, 3, "gsub")
end

local function replace_match(subject, replacement, first, last, ...)
  if not first then return nil end
  local whole_match = get_match_values(subject, first, last)
  return first, last,
    compute_replacement(replacement, whole_match, get_match_values(subject, first, last, ...))
end

function library.gsub(subject, pattern, replacement, max_count)
  subject, pattern = check_string(subject, 1, "gsub"), check_string(pattern, 2, "gsub")
  max_count = check_integer(max_count, 4, "gsub", #subject + 1)
  if type(replacement) == "number" then replacement = sandbox.format_number(replacement) end
  if type(replacement) == "string" then
    if #replacement <= MAX_NATIVE_REPLACEMENT_BYTES and try_charge_native_search(pattern, #subject)
    then
      local result, count = gsub(subject, pattern, replacement, max_count)
      charge_bytes(#result)
      return result, count
    end
  elseif type(replacement) ~= "table" and type(replacement) ~= "function" then
    sandbox.raise_argument_error(3, "gsub", "string/function/table expected")
  end
  local search = create_search(subject, pattern)
  local parts, count, index, uncopied_index = {}, 0, 1, 1
  while count < max_count do
    local first, last, text = replace_match(subject, replacement, find_match(search, index))
    if not first then break end
    parts[2 * count + 1], parts[2 * count + 2] = sub(subject, uncopied_index, first - 1), text
    count, uncopied_index, index = count + 1, last + 1, (last < first and first or last) + 1
    if search.is_anchored then break end
  end
  parts[2 * count + 1] = sub(subject, uncopied_index)
  return join_strings(parts), count
end

sandbox.map_chunks, sandbox.string_library = map_chunks, library
sandbox.globals.string = sandbox.make_read_only(library)
native.debug.setmetatable("", {
  __index = library,
  __metatable = sandbox.make_read_only({__index = sandbox.globals.string}),
})
