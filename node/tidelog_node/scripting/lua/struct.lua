-- The `struct` library, which packs values as C would on a little-endian 64-bit machine.

local native, sandbox = ...
local tonumber, type, unpack = native.tonumber, native.type, native.unpack
local find, rep, reverse, sub =
  native.string.find, native.string.rep, native.string.reverse, native.string.sub
local check_number, check_string = sandbox.check_number, sandbox.check_string
local raise, raise_argument_error = sandbox.raise, sandbox.raise_argument_error

local SIZE_BY_OPTION = {b = 1, B = 1, h = 2, H = 2, l = 8, L = 8, T = 8, f = 4, d = 8, x = 1, s = 0}
local IS_SIGNED_BY_INTEGER_OPTION = {
  b = true, h = true, i = true, l = true, B = false, H = false, I = false, L = false, T = false,
}
local MAX_INTEGER_BYTES = 32
local MAX_VALUE_COUNT = 7990

local library = {}

local function read_size(layout, index, default)
  local stop = sandbox.skip_run(layout, index, "^%d*")
  local size = tonumber(sub(layout, index, stop - 1)) or default
  if size > 2147483647 then raise("integral size overflow") end
  return size, stop
end

-- Returns an iterator over the option, size, alignment and byte order of each field of `layout`.
local function iterate_fields(layout, function_name)
  layout = check_string(layout, 1, function_name)
  local index, max_alignment, is_little_endian = 1, 1, true
  return function()
    while index <= #layout do
      local option = sub(layout, index, index)
      local size = SIZE_BY_OPTION[option]
      index = index + 1
      if option == "c" then
        size, index = read_size(layout, index, 1)
      elseif option == "i" or option == "I" then
        size, index = read_size(layout, index, 4)
        if size > MAX_INTEGER_BYTES then
          raise("integral size " .. size .. " is larger than limit of " .. MAX_INTEGER_BYTES)
        end
      elseif option == "!" then
        max_alignment, index = read_size(layout, index, 8)
        if native.math.frexp(max_alignment) ~= 0.5 then
          raise("alignment " .. max_alignment .. " is not a power of 2")
        end
      elseif option == "<" or option == ">" then
        is_little_endian = option == "<"
      elseif not size and option ~= " " then
        raise_argument_error(1, function_name, "invalid format option '" .. option .. "'")
      end
      if size then
        local alignment = (option == "c" or size == 0) and 1 or native.math.min(size, max_alignment)
        return option, size, alignment, is_little_endian
      end
    end
  end
end

local function pack_number(option, size, value, index)
  local number = check_number(value, index, "pack")
  if option == "f" or option == "d" then return sandbox.encode_float(number, size) end
  if not (number >= -2 ^ 63 and number < 2 ^ 64) then number = number > 0 and 0 or 2 ^ 63 end
  -- The value is 64 bits wide, so any further bytes are zero.
  return rep("\0", size - 8)
    .. sandbox.encode_integer(sandbox.truncate_number(number), size < 8 and size or 8)
end

local function pack_string(option, size, value, index)
  local text = check_string(value, index, "pack")
  if #text < size then raise_argument_error(index, "pack", "string too short") end
  sandbox.charge_bytes(#text)
  return option == "s" and text .. "\0" or size > 0 and sub(text, 1, size) or text
end

function library.pack(layout, ...)
  local values, value_count, parts, offset = {...}, 0, {}, 0
  for option, size, alignment, is_little_endian in iterate_fields(layout, "pack") do
    local padding, data = rep("\0", -offset % alignment), "\0"
    if option ~= "x" then value_count = value_count + 1 end
    if option == "c" or option == "s" then
      data = pack_string(option, size, values[value_count], value_count + 1)
    elseif option ~= "x" then
      data = pack_number(option, size, values[value_count], value_count + 1)
      if is_little_endian then data = reverse(data) end
    end
    parts[#parts + 1], offset = padding .. data, offset + #padding + #data
  end
  return sandbox.join_strings(parts)
end

local function unpack_number(option, field)
  if option == "f" or option == "d" then return sandbox.decode_float(field, 1, #field) end
  if field == "" then return 0 end
  field = sub(field, -8)
  return sandbox.decode_integer(field, 1, #field, IS_SIGNED_BY_INTEGER_OPTION[option])
end

function library.unpack(layout, data, position)
  data = check_string(data, 2, "unpack")
  local values, offset = {}, sandbox.check_integer(position, 3, "unpack", 1) - 1
  if offset < 0 then raise_argument_error(3, "unpack", "offset must be 1 or greater") end
  for option, size, alignment, is_little_endian in iterate_fields(layout, "unpack") do
    offset = offset + -offset % alignment
    if option == "c" and size == 0 then
      size = values[#values]
      if type(size) ~= "number" then raise("format 'c0' needs a previous size") end
      values[#values], size = nil, sandbox.truncate_number(size)
    end
    if not (size >= 0 and offset + size <= #data) then
      raise_argument_error(2, "unpack", "data string too short")
    end
    if option == "s" then
      local zero_index = find(data, "\0", offset + 1, true)
      sandbox.charge_bytes((zero_index or #data) - offset)
      size = (zero_index or raise("unfinished string in data")) - offset
    end
    sandbox.charge_bytes(size)
    local field = sub(data, offset + 1, offset + (option == "s" and size - 1 or size))
    if option == "c" or option == "s" then
      values[#values + 1] = field
    elseif option ~= "x" then
      values[#values + 1] = unpack_number(option, is_little_endian and reverse(field) or field)
    end
    if #values > MAX_VALUE_COUNT then raise("stack overflow (too many results)") end
    offset = offset + size
  end
  values[#values + 1] = offset + 1
  return unpack(values)
end

function library.size(layout)
  local offset = 0
  for option, size, alignment in iterate_fields(layout, "size") do
    if option == "s" then raise_argument_error(1, "size", "option 's' has no fixed size") end
    if size == 0 and option == "c" then
      raise_argument_error(1, "size", "option 'c0' has no fixed size")
    end
    offset = offset + -offset % alignment + size
  end
  return offset
end

sandbox.globals.struct = sandbox.make_read_only(library)
