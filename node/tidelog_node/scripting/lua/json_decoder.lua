-- Decodes JSON as Redis's `cjson` does.

local native, sandbox = ...
local setmetatable, tonumber = native.setmetatable, native.tonumber
local byte, char, find, lower, match, sub = native.string.byte, native.string.char,
  native.string.find, native.string.lower, native.string.match, native.string.sub
local floor = native.math.floor
local charge_bytes, raise, skip_run = sandbox.charge_bytes, sandbox.raise, sandbox.skip_run

-- The only userdata that a script can reach.
local NULL = native.newproxy()
local ARRAY_METATABLE = sandbox.make_read_only({__is_cjson_array = true})
local QUOTE, SPACE = byte('" ', 1, 2)
local PUNCTUATION_TOKENS = {
  [byte("{")] = "T_OBJ_BEGIN", [byte("}")] = "T_OBJ_END", [byte(":")] = "T_COLON",
  [byte("[")] = "T_ARR_BEGIN", [byte("]")] = "T_ARR_END", [byte(",")] = "T_COMMA", [0] = "T_END",
}
local UNESCAPED = {
  ['"'] = '"', ["\\"] = "\\", ["/"] = "/", b = "\b", f = "\f", n = "\n", r = "\r", t = "\t",
}
-- The forms that C's strtod accepts, longest first.
local NUMBER_PATTERNS = {
  "^[-+]?0x%x+", "^[-+]?%d+%.?%d*e[-+]?%d+", "^[-+]?%d+%.?%d*", "^[-+]?%.%d+e[-+]?%d+",
  "^[-+]?%.%d+", "^[-+]?infinity", "^[-+]?inf", "^[-+]?nan",
}
local MAX_NUMBER_BYTES = 512
-- A plain string or integer that fits in this many bytes takes one search.
local WINDOW_BYTES = 32

local function encode_utf8(code)
  if code < 0x80 then return char(code) end
  local tail, lead, lead_limit = "", 0x80, 0x40
  while code >= lead_limit do
    tail, code = char(0x80 + code % 64) .. tail, floor(code / 64)
    lead, lead_limit = lead + lead_limit, lead_limit / 2
  end
  return char(lead + code) .. tail
end

local function read_code_unit(text, index)
  local digits = match(text, "^\\u(%x%x%x%x)", index)
  return digits and tonumber(digits, 16)
end

-- Returns the text of the escape at `index` and the index after it, or nil and the problem.
local function read_escape(text, index)
  local letter = sub(text, index + 1, index + 1)
  if UNESCAPED[letter] then return UNESCAPED[letter], index + 2 end
  if letter ~= "u" then return nil, "invalid escape code" end
  local code = read_code_unit(text, index)
  if code and (code < 0xd800 or code > 0xdfff) then return encode_utf8(code), index + 6 end
  local low = code and code < 0xdc00 and read_code_unit(text, index + 6)
  if not low or low < 0xdc00 or low > 0xdfff then return nil, "invalid unicode escape code" end
  return encode_utf8(0x10000 + (code - 0xd800) * 0x400 + low - 0xdc00), index + 12
end

local function read_string(text, start)
  local parts, index = nil, start + 1
  local _, length, simple_text = find(sub(text, index, start + WINDOW_BYTES), '^([^"\\%z]*)"')
  if length then return "T_STRING", start, index + length, simple_text end
  while true do
    local stop = skip_run(text, index, '^[^"\\%z]*')
    local part, code = sub(text, index, stop - 1), byte(text, stop) or 0
    charge_bytes(#part)
    if code == QUOTE and not parts then return "T_STRING", start, stop + 1, part end
    if code == 0 then return "unexpected end of string", stop end
    parts = parts or {}
    parts[#parts + 1] = part
    if code == QUOTE then return "T_STRING", start, stop + 1, sandbox.join_strings(parts) end
    part, index = read_escape(text, stop)
    if not part then return index, stop end
    parts[#parts + 1] = part
  end
end

local function read_word(text, start, settings)
  local digits = match(sub(text, start, start + WINDOW_BYTES), "^([1-9]%d*)[,}%]]")
  if digits then return "T_NUMBER", start, start + #digits, tonumber(digits) end
  local stop = skip_run(text, start, "^[%w.+-]*")
  local word = sub(text, start, stop - start > MAX_NUMBER_BYTES and start or stop - 1)
  if find(word, "^%-?[1-9]%d*$") then return "T_NUMBER", start, stop, tonumber(word) end
  if find(word, "^true") then return "T_BOOLEAN", start, start + 4, true end
  if find(word, "^false") then return "T_BOOLEAN", start, start + 5, false end
  if find(word, "^null") then return "T_NULL", start, start + 4, NULL end
  word = lower(word)
  local is_nonstandard = find(word, "^%-?0[%dx]") or find(word, "^%-?inf")
    or find(word, "^%-?nan") or find(word, "^%+")
  if is_nonstandard and not settings.decode_invalid_numbers then
    return find(word, "^[%d-]") and "invalid number" or "invalid token", start
  end
  if not is_nonstandard and not find(word, "^[%d-]") then return "invalid token", start end
  sandbox.charge(#word * #word / 4)
  for index = 1, #NUMBER_PATTERNS do
    digits = match(word, NUMBER_PATTERNS[index])
    if digits then return "T_NUMBER", start, start + #digits, tonumber(digits) end
  end
  return "invalid number", start
end

-- Returns the next token's name or a problem, its index, the index after it, and its value.
local function read_token(text, index, settings)
  local code = byte(text, index) or 0
  if code <= SPACE then
    index = skip_run(text, index, "^[ \t\r\n]*")
    code = byte(text, index) or 0
  end
  if PUNCTUATION_TOKENS[code] then return PUNCTUATION_TOKENS[code], index, index + 1 end
  if code == QUOTE then return read_string(text, index) end
  return read_word(text, index, settings)
end

local function raise_unexpected(expected, token, index)
  raise("Expected " .. expected .. " but found " .. token .. " at character " .. index)
end

local read_value

local function read_object(text, index, depth, settings)
  local object = {}
  local token, start, stop, key = read_token(text, index, settings)
  if token == "T_OBJ_END" then return object, stop end
  while true do
    if token ~= "T_STRING" then raise_unexpected("object key string", token, start) end
    token, start, stop = read_token(text, stop, settings)
    if token ~= "T_COLON" then raise_unexpected("colon", token, start) end
    object[key], stop = read_value(text, depth, settings, read_token(text, stop, settings))
    token, start, stop = read_token(text, stop, settings)
    if token == "T_OBJ_END" then return object, stop end
    if token ~= "T_COMMA" then raise_unexpected("comma or object end", token, start) end
    token, start, stop, key = read_token(text, stop, settings)
  end
end

local function read_array(text, index, depth, settings)
  local array, count = {}, 0
  if settings.decode_array_with_array_mt then setmetatable(array, ARRAY_METATABLE) end
  local token, start, stop, value = read_token(text, index, settings)
  if token == "T_ARR_END" then return array, stop end
  while true do
    count = count + 1
    array[count], stop = read_value(text, depth, settings, token, start, stop, value)
    token, start, stop = read_token(text, stop, settings)
    if token == "T_ARR_END" then return array, stop end
    if token ~= "T_COMMA" then raise_unexpected("comma or array end", token, start) end
    token, start, stop, value = read_token(text, stop, settings)
  end
end

-- Returns the value that starts with the given token, and the index after it.
function read_value(text, depth, settings, token, start, stop, value)
  if value ~= nil then return value, stop end
  local read = token == "T_OBJ_BEGIN" and read_object or token == "T_ARR_BEGIN" and read_array
  if not read then raise_unexpected("value", token, start) end
  if depth >= settings.decode_max_depth then
    raise("Found too many nested data structures (" .. depth + 1 .. ") at character " .. start)
  end
  return read(text, stop, depth + 1, settings)
end

function sandbox.decode_json(text, settings)
  if #text >= 2 and (byte(text, 1) == 0 or byte(text, 2) == 0) then
    raise("JSON parser does not support UTF-16 or UTF-32")
  end
  local value, index = read_value(text, 0, settings, read_token(text, 1, settings))
  local token, start = read_token(text, index, settings)
  if token ~= "T_END" then raise_unexpected("the end", token, start) end
  return value
end

sandbox.json_null = NULL
