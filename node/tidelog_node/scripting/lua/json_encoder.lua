-- Encodes JSON as Redis's `cjson` does.

local native, sandbox = ...
local next, rawget, type = native.next, native.rawget, native.type
local char, format, gsub = native.string.char, native.string.format, native.string.gsub
local floor, huge = native.math.floor, native.math.huge
local get_metatable = native.debug.getmetatable
local map_chunks, raise = sandbox.map_chunks, sandbox.raise

local SHORT_STRING_BYTES = 32
local ESCAPED_CLASS = '[%z\1-\31"\\/\127]'
local ESCAPES = {
  ['"'] = '\\"', ["\\"] = "\\\\", ["/"] = "\\/", ["\127"] = "\\u007f",
  ["\b"] = "\\b", ["\f"] = "\\f", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t",
}
for code = 0, 31 do ESCAPES[char(code)] = ESCAPES[char(code)] or format("\\u%04x", code) end

local function raise_encode_error(value, problem)
  raise("Cannot serialise " .. type(value) .. ": " .. problem)
end

local function escape_chunk(text)
  return (gsub(text, ESCAPED_CLASS, ESCAPES))
end

local function encode_string(text)
  if #text <= SHORT_STRING_BYTES then return '"' .. gsub(text, ESCAPED_CLASS, ESCAPES) .. '"' end
  return '"' .. map_chunks(text, escape_chunk, 4) .. '"'
end

local function encode_number(number, settings)
  if number > -huge and number < huge then
    local precision = settings.encode_number_precision
    return format(precision == 14 and "%.14g" or "%." .. precision .. "g", number)
  end
  if not settings.encode_invalid_numbers then
    raise_encode_error(number, "must not be NaN or Inf")
  end
  return settings.encode_invalid_numbers == "null" and "null" or sandbox.format_number(number)
end

-- Returns the length of `value` as a JSON array, or nil if it is an object.
local function get_array_length(value, settings)
  local metatable = get_metatable(value)
  if metatable and sandbox.globals.rawget(metatable, "__is_cjson_array") then return #value end
  local count, max_key = 0, 0
  for key in next, value do
    if type(key) ~= "number" or key < 1 or key ~= floor(key) then return nil end
    count, max_key = count + 1, key > max_key and key or max_key
  end
  local ratio = settings.sparse_ratio
  if ratio > 0 and max_key > count * ratio and max_key > settings.sparse_safe_length then
    if settings.sparse_conversion then return nil end
    raise_encode_error(value, "excessively sparse array")
  end
  return count > 0 and max_key or nil
end

local write_value

local function write_table(parts, value, depth, settings)
  if depth > settings.encode_max_depth then
    raise("Cannot serialise, excessive nesting (" .. depth .. ")")
  end
  sandbox.charge_traversal()
  local length = get_array_length(value, settings)
  if length then
    parts[#parts + 1] = "["
    for index = 1, length do
      if index > 1 then parts[#parts + 1] = "," end
      write_value(parts, rawget(value, index), depth, settings)
    end
    parts[#parts + 1] = "]"
    return
  end
  local separator = "{"
  for key, item in next, value do
    if type(key) == "number" then
      key = encode_number(key, settings)
    elseif type(key) ~= "string" then
      raise_encode_error(key, "table key must be a number or string")
    end
    parts[#parts + 1], separator = separator .. encode_string(key) .. ":", ","
    write_value(parts, item, depth, settings)
  end
  parts[#parts + 1] = separator == "{" and "{}" or "}"
end

function write_value(parts, value, depth, settings)
  local value_type = type(value)
  if value_type == "string" then
    parts[#parts + 1] = encode_string(value)
  elseif value_type == "number" then
    parts[#parts + 1] = encode_number(value, settings)
  elseif value_type == "table" then
    write_table(parts, value, depth + 1, settings)
  elseif value_type == "boolean" then
    parts[#parts + 1] = value and "true" or "false"
  elseif value == nil or value_type == "userdata" then
    parts[#parts + 1] = "null"
  else
    raise_encode_error(value, "type not supported")
  end
end

function sandbox.encode_json(value, settings)
  local parts = {}
  write_value(parts, value, 0, settings)
  return sandbox.join_strings(parts)
end
