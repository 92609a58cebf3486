-- `string.format`, without the conversions that C leaves to the processor.

local native, sandbox = ...
local find, format, match, sub =
  native.string.find, native.string.format, native.string.match, native.string.sub
local floor = native.math.floor
local check_number, check_string, raise = sandbox.check_number, sandbox.check_string, sandbox.raise

local MAX_SPECIFIER_BYTES = 16
-- `%s` copies a string of this length or more unchanged, unless it has a precision.
local MIN_UNFORMATTED_BYTES = 100
local INT64_LIMIT = 2 ^ 63

local function quote_chunk(text)
  return sub(format("%q", text), 2, -2)
end

local function format_unsigned(modifiers, conversion, number)
  if number >= 2 * INT64_LIMIT then
    number = 0
  elseif number <= -1 and number >= -INT64_LIMIT then
    number = sandbox.truncate_number(number)
    if conversion == "x" or conversion == "X" then
      local specifiers = "%" .. conversion .. "%08" .. conversion
      return format(specifiers, floor(number / 2 ^ 32) % 2 ^ 32, number % 2 ^ 32)
    end
    return format_unsigned(modifiers, conversion, number + 2 * INT64_LIMIT)
  elseif not (number > -1) then
    number = INT64_LIMIT
  end
  return format("%" .. modifiers .. conversion, number)
end

local function format_value(modifiers, conversion, value, index)
  local specifier = "%" .. modifiers .. conversion
  if conversion == "s" then
    value = check_string(value, index, "format")
    if #value >= MIN_UNFORMATTED_BYTES and not find(modifiers, ".", 1, true) then return value end
    return format(specifier, value)
  elseif conversion == "q" then
    return '"' .. sandbox.map_chunks(check_string(value, index, "format"), quote_chunk, 1) .. '"'
  elseif conversion == "c" then
    return format(specifier, sandbox.check_integer(value, index, "format"))
  elseif not find(conversion, "[diouxXeEfgG]") then
    raise("invalid option '%" .. conversion .. "' to 'format'")
  end
  local number = check_number(value, index, "format")
  if conversion == "d" or conversion == "i" then
    if not (number >= -INT64_LIMIT and number < INT64_LIMIT) then number = -INT64_LIMIT end
  elseif find(conversion, "[ouxX]") then
    return format_unsigned(modifiers, conversion, number)
  elseif number ~= number then
    return "nan"
  end
  return format(specifier, number)
end

function sandbox.string_library.format(template, ...)
  template = check_string(template, 1, "format")
  sandbox.charge_bytes(#template)
  local values, parts, value_count, index = {...}, {}, 0, 1
  while true do
    local percent_index = find(template, "%", index, true)
    parts[#parts + 1] = sub(template, index, (percent_index or 0) - 1)
    if not percent_index then return sandbox.join_strings(parts) end
    local specifier = sub(template, percent_index + 1, percent_index + MAX_SPECIFIER_BYTES)
    local modifiers, conversion = match(specifier, "^([-+ #0]*%d*%.?%d*)(.?)")
    if modifiers == "" and conversion == "%" then
      parts[#parts + 1] = "%"
    else
      value_count = value_count + 1
      parts[#parts + 1] = format_value(modifiers, conversion, values[value_count], value_count + 1)
    end
    index = percent_index + #modifiers + 2
  end
end
