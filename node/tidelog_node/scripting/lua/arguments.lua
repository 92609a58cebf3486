-- Validates the arguments of library functions, with Lua's error messages, and charges for them.

local native, sandbox = ...
local tonumber, type = native.tonumber, native.type
local ceil, floor = native.math.ceil, native.math.floor
local charge_bytes, raise = sandbox.charge_bytes, sandbox.raise

local MAX_INTEGER = 2147483647

local function raise_argument_error(index, function_name, problem)
  raise("bad argument #" .. index .. " to '" .. function_name .. "' (" .. problem .. ")")
end

local function raise_type_error(value, index, function_name, expected_type)
  local actual_type = value == nil and "no value" or type(value)
  raise_argument_error(index, function_name, expected_type .. " expected, got " .. actual_type)
end

-- The sign that C prints for NaN depends on the processor.
local function format_number(number)
  return number == number and number .. "" or "nan"
end

local function check_number(value, index, function_name)
  if type(value) == "number" then return value end
  if type(value) == "string" then charge_bytes(#value) end
  return tonumber(value) or raise_type_error(value, index, function_name, "number")
end

local function truncate_number(number)
  return number < 0 and ceil(number) or floor(number)
end

-- The result fits a C int. How C converts any other number depends on the processor.
function sandbox.check_integer(value, index, function_name, default)
  if value == nil and default then return default end
  local number = check_number(value, index, function_name)
  if number >= 0 then return number < MAX_INTEGER and floor(number) or MAX_INTEGER end
  if number < 0 then return number > -MAX_INTEGER and ceil(number) or -MAX_INTEGER end
  return 0
end

-- The caller charges for the bytes that it reads.
function sandbox.check_string(value, index, function_name)
  local value_type = type(value)
  if value_type == "string" then return value end
  if value_type == "number" then return format_number(value) end
  raise_type_error(value, index, function_name, "string")
end

function sandbox.check_type(value, index, function_name, expected_type)
  if type(value) ~= expected_type then
    raise_type_error(value, index, function_name, expected_type)
  end
end

sandbox.raise_argument_error, sandbox.check_number = raise_argument_error, check_number
sandbox.format_number, sandbox.truncate_number = format_number, truncate_number
