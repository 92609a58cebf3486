-- The `redis` table: the API of a running script, and that of a library which is being loaded.

local native, sandbox = ...
local error, rawget, select, tonumber, type =
  native.error, native.rawget, native.select, native.tonumber, native.type
local find, lower, sub = native.string.find, native.string.lower, native.string.sub
local host, charge = sandbox.host, sandbox.charge

local CHECK_PERMISSION_MODE = 0
local SHA1_UNITS = 400
local LOG_UNITS = 4000
local MAX_LOG_BYTES = 1024
local MAX_NAME_BYTES = 256
local WRONG_ARGUMENTS = "ERR wrong number or type of arguments"
local IS_FUNCTION_FLAG = {
  ["no-writes"] = true, ["allow-oom"] = true, ["allow-stale"] = true, ["no-cluster"] = true,
  ["allow-cross-slot-keys"] = true,
}

local api = {
  REPL_NONE = 0, REPL_AOF = 1, REPL_SLAVE = 2, REPL_REPLICA = 2, REPL_ALL = 3,
}
local loading_api = {}
local common_api = {
  LOG_DEBUG = 0, LOG_VERBOSE = 1, LOG_NOTICE = 2, LOG_WARNING = 3,
  REDIS_VERSION = "8.8.0", REDIS_VERSION_NUM = 0x080800,
}

local function raise_error(message)
  error({err = "ERR " .. message})
end

local function is_text(value)
  return type(value) == "string" or type(value) == "number"
end

api.call, api.pcall = sandbox.create_command_runner(true), sandbox.create_command_runner(false)

local check_permission = sandbox.create_command_runner(true, CHECK_PERMISSION_MODE)

function api.acl_check_cmd(...)
  return check_permission(...) == 1
end

function api.error_reply(...)
  local message = ...
  if select("#", ...) ~= 1 or type(message) ~= "string" then return {err = WRONG_ARGUMENTS} end
  sandbox.reserve_string(#message)
  if sub(message, 1, 1) == "-" then message = sub(message, 2) end
  return {err = find(message, " ", 1, true) and message or "ERR " .. message}
end

function api.status_reply(...)
  if select("#", ...) ~= 1 or type(...) ~= "string" then return {err = WRONG_ARGUMENTS} end
  return {ok = ...}
end

function api.sha1hex(...)
  if select("#", ...) ~= 1 then raise_error("wrong number of arguments") end
  local text = is_text(...) and sandbox.check_string(...) or ""
  charge(SHA1_UNITS + #text)
  return host.compute_sha1(text) or sandbox.abort("host")
end

function api.setresp(...)
  if select("#", ...) ~= 1 then raise_error("redis.setresp() requires one argument.") end
  local version = sandbox.globals.tonumber((...))
  if version ~= 2 and version ~= 3 then raise_error("RESP version must be 2 or 3.") end
  sandbox.run.resp_version = version
end

-- Every write is replicated, whatever the flags.
function api.set_repl(...)
  if select("#", ...) ~= 1 then raise_error("redis.set_repl() requires one argument.") end
  local flags = sandbox.globals.tonumber((...)) or 0
  if not (flags >= 0 and flags <= api.REPL_ALL) then
    raise_error("Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE.")
  end
end

function api.replicate_commands() return true end
-- These two have an effect only in Redis's debugger.
function api.breakpoint() return false end
function api.debug() end

function common_api.log(level, ...)
  local values, count, message = {...}, select("#", ...), nil
  if count == 0 then raise_error("redis.log() requires two arguments or more.") end
  sandbox.charge_string(level)
  level = tonumber(level) or raise_error("First argument must be a number (log level).")
  if not (level >= 0 and level <= common_api.LOG_WARNING) then raise_error("Invalid log level.") end
  for index = 1, count do
    if is_text(values[index]) then
      local text = sub(sandbox.check_string(values[index]), 1, MAX_LOG_BYTES)
      message = sub(message and message .. " " .. text or text, 1, MAX_LOG_BYTES)
    end
  end
  charge(LOG_UNITS)
  if not host.log(level, message or "") then sandbox.abort("host") end
end

local function check_named_arguments(arguments)
  if type(arguments) ~= "table" then
    raise_error("calling redis.register_function with a single argument is only applicable to "
      .. "Lua table (representing named arguments).")
  end
  for name, value in sandbox.globals.pairs(arguments) do
    local subject = " argument given to redis.register_function must be a "
    if name == "function_name" or name == "description" then
      if not is_text(value) then raise_error(name .. subject .. "string") end
    elseif name == "callback" then
      if type(value) ~= "function" then raise_error(name .. subject .. "function") end
    elseif name ~= "flags" then
      raise_error("unknown argument given to redis.register_function")
    elseif type(value) ~= "table" then
      raise_error("flags argument to redis.register_function must be a table representing "
        .. "function flags")
    end
  end
  if not rawget(arguments, "function_name") then
    raise_error("redis.register_function must get a function name argument")
  end
  if not rawget(arguments, "callback") then
    raise_error("redis.register_function must get a callback argument")
  end
  return arguments.function_name, arguments.callback, rawget(arguments, "description"),
    rawget(arguments, "flags")
end

local function check_flags(flags)
  local names = {}
  for index, flag in native.ipairs(flags or names) do
    names[index] = IS_FUNCTION_FLAG[flag] and flag or raise_error("unknown flag given")
  end
  return names
end

local function describe_function(registry, ...)
  local argument_count = select("#", ...)
  local name, callback = ...
  local description, flags
  if argument_count == 1 then
    name, callback, description, flags = check_named_arguments(...)
  elseif argument_count ~= 2 then
    raise_error("wrong number of arguments to redis.register_function")
  elseif not is_text(name) then
    raise_error("first argument to redis.register_function must be a string")
  elseif type(callback) ~= "function" then
    raise_error("second argument to redis.register_function must be a function")
  end
  name, flags = sandbox.check_string(name), check_flags(flags)
  if #name > MAX_NAME_BYTES then
    raise_error("a function name can be at most " .. MAX_NAME_BYTES .. " bytes")
  end
  if not find(name, "^[%w_]+$") then
    raise_error("Library names can only contain letters, numbers, or underscores(_) and must be "
      .. "at least one character long")
  end
  local key = lower(name)
  if registry.names[key] then raise_error("Function already exists in the library") end
  registry.names[key] = true
  registry.descriptions[#registry.descriptions + 1] =
    {name, description and sandbox.check_string(description) or false, flags}
end

function loading_api.register_function(...)
  local registry = sandbox.registry
  if not registry then
    raise_error("redis.register_function can only be called on FUNCTION LOAD command")
  end
  if registry.descriptions then return describe_function(registry, ...) end
  -- FUNCTION LOAD has validated the arguments, so a call only looks for its own function.
  if registry.callback then return end
  local name, callback = ...
  if type(name) == "table" then
    name, callback = rawget(name, "function_name"), rawget(name, "callback")
  end
  name = sandbox.check_string(name, 1, "register_function")
  if #name == #registry.called_name and lower(name) == registry.called_name then
    registry.callback = callback
  end
end

for name, value in native.pairs(common_api) do api[name], loading_api[name] = value, value end
native.setmetatable(loading_api, {__index = sandbox.raise_missing_global})
sandbox.redis_api = sandbox.make_read_only(api)
sandbox.loading_api = sandbox.make_read_only(loading_api)
