-- The `cmsgpack` library: MessagePack, with the choices of Redis's implementation.

local native, sandbox = ...
local next, rawget, select, type, unpack =
  native.next, native.rawget, native.select, native.type, native.unpack
local byte, char, sub = native.string.byte, native.string.char, native.string.sub
local floor, ldexp = native.math.floor, native.math.ldexp
local encode_integer, decode_integer = sandbox.encode_integer, sandbox.decode_integer
local encode_float, decode_float = sandbox.encode_float, sandbox.decode_float
local charge_bytes, raise = sandbox.charge_bytes, sandbox.raise

-- A table that is nested more deeply is packed as nil.
local MAX_PACKED_DEPTH = 16
local MAX_UNPACKED_DEPTH = 4000
local MAX_VALUE_COUNT = 7990
local MISSING_BYTES = "Missing bytes in input."
local FIXED_MAP, FIXED_ARRAY, FIXED_STRING, NEGATIVE_INTEGER = 0x80, 0x90, 0xa0, 0xe0
local NIL, FALSE, TRUE, FLOAT_32, FLOAT_64 = 0xc0, 0xc2, 0xc3, 0xca, 0xcb
local UINT_8, INT_8, INT_64, STRING_8, ARRAY_16, MAP_16 = 0xcc, 0xd0, 0xd3, 0xd9, 0xdc, 0xde
-- The size of the integer that follows each tag.
local SIZE_BY_TAG = {
  [0xca] = 4, [0xcb] = 8, [0xcc] = 1, [0xcd] = 2, [0xce] = 4, [0xcf] = 8,
  [0xd0] = 1, [0xd1] = 2, [0xd2] = 4, [0xd3] = 8, [0xd9] = 1, [0xda] = 2, [0xdb] = 4,
  [0xdc] = 2, [0xdd] = 4, [0xde] = 2, [0xdf] = 4,
}

local library = {_NAME = "cmsgpack", _VERSION = "lua-cmsgpack 0.4.0"}

-- Encodes `integer` with the first tag from `tag` whose unsigned range includes `magnitude`.
local function encode_tagged(tag, integer, magnitude)
  local size = SIZE_BY_TAG[tag]
  while size < 8 and magnitude >= ldexp(1, 8 * size) do tag, size = tag + 1, 2 * size end
  return char(tag) .. encode_integer(integer, size)
end

local function encode_header(count, fixed_tag, fixed_limit, tag)
  return count < fixed_limit and char(fixed_tag + count) or encode_tagged(tag, count, count)
end

local function encode_number(number)
  if number == floor(number) and number >= -2 ^ 63 and number < 2 ^ 63 then
    if number >= -32 and number < 128 then return char(number % 256) end
    if number > 0 then return encode_tagged(UINT_8, number, number) end
    return encode_tagged(INT_8, number, -2 * number - 1)
  end
  local single = encode_float(number, 4)
  if decode_float(single, 1, 4) == number then return char(FLOAT_32) .. single end
  return char(FLOAT_64) .. encode_float(number, 8)
end

-- Returns the number of keys, and whether they are the integers from 1 to that number.
local function measure_table(value)
  sandbox.charge_traversal()
  local count, max_key, has_only_indexes = 0, 0, true
  for key in next, value do
    count = count + 1
    if type(key) ~= "number" or key < 1 or key ~= floor(key) then
      has_only_indexes = false
    elseif key > max_key then
      max_key = key
    end
  end
  return count, has_only_indexes and max_key == count
end

local function write_value(parts, value, depth)
  local value_type = type(value)
  if value_type == "string" then
    parts[#parts + 1] = encode_header(#value, FIXED_STRING, 32, STRING_8)
    parts[#parts + 1] = value
  elseif value_type == "number" then
    parts[#parts + 1] = encode_number(value)
  elseif value_type == "boolean" then
    parts[#parts + 1] = char(value and TRUE or FALSE)
  elseif value_type ~= "table" or depth == MAX_PACKED_DEPTH then
    parts[#parts + 1] = char(NIL)
  else
    local count, is_array = measure_table(value)
    if is_array then
      parts[#parts + 1] = encode_header(count, FIXED_ARRAY, 16, ARRAY_16)
      for index = 1, count do write_value(parts, rawget(value, index), depth + 1) end
    else
      parts[#parts + 1] = encode_header(count, FIXED_MAP, 16, MAP_16)
      for key, item in next, value do
        write_value(parts, key, depth + 1)
        write_value(parts, item, depth + 1)
      end
    end
  end
end

function library.pack(...)
  local values, count, parts = {...}, select("#", ...), {}
  if count == 0 then sandbox.raise_argument_error(0, "pack", "MessagePack pack needs input.") end
  for index = 1, count do write_value(parts, values[index], 0) end
  return sandbox.join_strings(parts)
end

local read_value

local function read_string(data, index, length)
  if index + length - 1 > #data then raise(MISSING_BYTES) end
  charge_bytes(length)
  return sub(data, index, index + length - 1), index + length
end

local function read_table(data, index, count, is_map, depth)
  if depth > MAX_UNPACKED_DEPTH then raise("stack overflow (too many nested tables)") end
  local result = {}
  local key, value
  if is_map then
    for _ = 1, count do
      key, index = read_value(data, index, depth + 1)
      value, index = read_value(data, index, depth + 1)
      if type(key) ~= "string" then
        sandbox.check_store(key, value)
        if key == nil or key ~= key then raise("table index is " .. (key and "NaN" or "nil")) end
      end
      result[key] = value
    end
  else
    for position = 1, count do
      value, index = read_value(data, index, depth + 1)
      if value == nil then sandbox.check_store(position, nil) end
      result[position] = value
    end
  end
  return result, index
end

local function read_sized_value(data, index, tag, depth)
  local size = SIZE_BY_TAG[tag] or raise("Bad data format in input.")
  if index + size - 1 > #data then raise(MISSING_BYTES) end
  if tag <= FLOAT_64 then return decode_float(data, index, size), index + size end
  -- As in Redis, an unsigned 64-bit integer is read as a signed one.
  local integer = decode_integer(data, index, size, size == 8 or tag >= INT_8 and tag <= INT_64)
  if tag <= INT_64 then return integer, index + size end
  if tag < ARRAY_16 then return read_string(data, index + size, integer) end
  return read_table(data, index + size, integer, tag >= MAP_16, depth)
end

-- Returns the value at `index`, and the index after it.
function read_value(data, index, depth)
  local tag = byte(data, index) or raise(MISSING_BYTES)
  index = index + 1
  if tag < FIXED_MAP then return tag, index end
  if tag < FIXED_STRING then return read_table(data, index, tag % 16, tag < FIXED_ARRAY, depth) end
  if tag < NIL then
    local stop = index + tag - FIXED_STRING
    if stop - 1 > #data then raise(MISSING_BYTES) end
    return sub(data, index, stop - 1), stop
  end
  if tag >= NEGATIVE_INTEGER then return tag - 256, index end
  if tag == NIL then return nil, index end
  if tag == FALSE or tag == TRUE then return tag == TRUE, index end
  return read_sized_value(data, index, tag, depth)
end

-- Returns the offset of the remaining data or -1, and then up to `max_count` values.
local function read_values(data, max_count, offset)
  if offset < 0 or max_count < 0 then
    raise("Invalid request to unpack with offset of " .. offset .. " and limit of " .. #data .. ".")
  end
  if offset > #data then
    raise("Start offset " .. offset .. " greater than input length " .. #data .. ".")
  end
  local values, count, index = {}, 0, offset + 1
  while index <= #data and count < max_count do
    if count == MAX_VALUE_COUNT then raise("stack overflow (too many return values at once)") end
    count = count + 1
    values[count], index = read_value(data, index, 0)
  end
  return index > #data and -1 or index - 1, unpack(values, 1, count)
end

function library.unpack(data)
  data = sandbox.check_string(data, 1, "unpack")
  return select(2, read_values(data, #data, 0))
end

function library.unpack_one(data, offset)
  data = sandbox.check_string(data, 1, "unpack_one")
  return read_values(data, 1, sandbox.check_integer(offset, 2, "unpack_one", 0))
end

function library.unpack_limit(data, max_count, offset)
  data = sandbox.check_string(data, 1, "unpack_limit")
  max_count = sandbox.check_integer(max_count, 2, "unpack_limit")
  offset = sandbox.check_integer(offset, 3, "unpack_limit", 0)
  if max_count == 0 and offset == 0 then return library.unpack(data) end
  return read_values(data, max_count, offset)
end

sandbox.globals.cmsgpack = sandbox.make_read_only(library)
