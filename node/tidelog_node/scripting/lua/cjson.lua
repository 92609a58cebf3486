-- The `cjson` library. Unlike in Redis, a setting lasts only until the script ends.

local native, sandbox = ...
local select, setmetatable = native.select, native.setmetatable
local raise_argument_error = sandbox.raise_argument_error

local MAX_INTEGER = 2147483647
local DEFAULT_SETTINGS = {
  decode_array_with_array_mt = false, decode_invalid_numbers = true, decode_max_depth = 1000,
  encode_invalid_numbers = false, encode_keep_buffer = true, encode_max_depth = 1000,
  encode_number_precision = 14,
  sparse_conversion = false, sparse_ratio = 2, sparse_safe_length = 10,
}
local SETTINGS_METATABLE = {__index = DEFAULT_SETTINGS}

local function check_switch(value, function_name)
  if value == true or value == "on" then return true end
  if value == false or value == "off" then return false end
  if value == "null" and function_name == "encode_invalid_numbers" then return value end
  raise_argument_error(1, function_name,
    "invalid option '" .. sandbox.check_string(value, 1, function_name) .. "'")
end

local function check_range(value, function_name, minimum, maximum)
  value = sandbox.check_integer(value, 1, function_name)
  if value < minimum or value > maximum then
    raise_argument_error(1, function_name,
      "expected integer between " .. minimum .. " and " .. maximum)
  end
  return value
end

-- The library keeps any changed settings in the field `json_settings` of `owner.run`.
local function create_library(owner)
  local library = {_NAME = "cjson", _VERSION = "2.1.0", null = sandbox.json_null}

  local function get_settings()
    return owner.run.json_settings or DEFAULT_SETTINGS
  end

  local function update_setting(name, value, function_name, check, minimum, maximum)
    if value ~= nil then
      owner.run.json_settings = owner.run.json_settings or setmetatable({}, SETTINGS_METATABLE)
      get_settings()[name] = check(value, function_name, minimum, maximum)
    end
    return get_settings()[name]
  end

  local function define_setting(name, check, minimum, maximum)
    library[name] = function(value)
      return update_setting(name, value, name, check, minimum, maximum)
    end
  end

  define_setting("decode_array_with_array_mt", check_switch)
  define_setting("decode_invalid_numbers", check_switch)
  define_setting("decode_max_depth", check_range, 1, MAX_INTEGER)
  define_setting("encode_invalid_numbers", check_switch)
  define_setting("encode_keep_buffer", check_switch)
  define_setting("encode_max_depth", check_range, 1, MAX_INTEGER)
  define_setting("encode_number_precision", check_range, 1, 14)

  function library.encode_sparse_array(conversion, ratio, safe_length)
    local name = "encode_sparse_array"
    return update_setting("sparse_conversion", conversion, name, check_switch),
      update_setting("sparse_ratio", ratio, name, check_range, 0, MAX_INTEGER),
      update_setting("sparse_safe_length", safe_length, name, check_range, 0, MAX_INTEGER)
  end

  function library.encode(...)
    if select("#", ...) ~= 1 then raise_argument_error(1, "encode", "expected 1 argument") end
    return sandbox.encode_json(..., get_settings())
  end

  function library.decode(...)
    if select("#", ...) ~= 1 then raise_argument_error(1, "decode", "expected 1 argument") end
    return sandbox.decode_json(sandbox.check_string(..., 1, "decode"), get_settings())
  end

  function library.new()
    return create_library({run = {}})
  end

  return library
end

sandbox.globals.cjson = sandbox.make_read_only(create_library(sandbox))
