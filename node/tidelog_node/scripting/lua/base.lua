-- The globals of a script: Lua's basic functions, coroutines, and the protection of shared tables.

local native, sandbox = ...
local error, next, pcall, rawget, rawset, select, setmetatable, tonumber, tostring, type, unpack =
  native.error, native.next, native.pcall, native.rawget, native.rawset, native.select,
  native.setmetatable, native.tonumber, native.tostring, native.type, native.unpack
local xpcall, loadstring, setfenv = native.xpcall, native.loadstring, native.setfenv
local create, resume, running =
  native.coroutine.create, native.coroutine.resume, native.coroutine.running
local get_metatable, getinfo = native.debug.getmetatable, native.debug.getinfo
local format = native.string.format
local environment, host, raise = sandbox.environment, sandbox.host, sandbox.raise
local charge, charge_string = sandbox.charge, sandbox.charge_string
local check_integer, check_string, check_type =
  sandbox.check_integer, sandbox.check_string, sandbox.check_type
local propagate_abort, charge_traversal = sandbox.propagate_abort, sandbox.charge_traversal

local MAX_UNPACKED_COUNT = 7999
local MAX_INDEX = 2147483647
local COROUTINE_UNITS = 400
local COMPILE_UNITS, COMPILE_UNITS_PER_BYTE = 100000, 400
local SECONDS_PER_UNIT = 5e-9

local globals = {}
-- The table behind each read-only proxy.
local contents_by_proxy = {}

local function raise_missing_global(_, name)
  raise("Script attempted to access nonexistent global variable '"
    .. check_string(name, 2, "__index") .. "'")
end

-- Returns a proxy for `contents`. Scripts share the libraries, so none may modify them.
local function make_read_only(contents)
  local metatable = {__index = contents, __newindex = sandbox.reject_write, __metatable = false}
  local proxy = setmetatable({}, metatable)
  contents_by_proxy[proxy] = contents
  return proxy
end

local function check_writable(target, function_name)
  if type(target) ~= "table" then check_type(target, 1, function_name, "table") end
  if contents_by_proxy[target] then error(sandbox.read_only_error, 0) end
end

local function get_next(target, key)
  if type(target) ~= "table" then check_type(target, 1, "next", "table") end
  charge_traversal()
  return next(contents_by_proxy[target] or target, key)
end

local function get_next_item(target, index)
  local is_valid = type(index) == "number" and index >= 0 and index < MAX_INDEX and index % 1 == 0
  index = (is_valid and index or check_integer(index, 2, "ipairs")) + 1
  local value = rawget(target, index)
  if value ~= nil then return index, value end
end

local function finish_protected_call(is_ok, ...)
  propagate_abort(is_ok, ...)
  return is_ok, ...
end

-- As in Redis, `pcall` returns the text of a command's error instead of its table.
local function finish_pcall(is_ok, ...)
  if is_ok then return true, ... end
  local failure = ...
  propagate_abort(false, failure)
  if type(failure) == "table" and type(failure.err) == "string" then failure = failure.err end
  return false, failure
end

globals._VERSION = native._VERSION
globals.getmetatable, globals.rawequal, globals.type = native.getmetatable, native.rawequal, type
globals.next = get_next

function globals.pairs(target)
  check_type(target, 1, "pairs", "table")
  return get_next, target, nil
end

function globals.ipairs(target)
  check_type(target, 1, "ipairs", "table")
  return get_next_item, target, 0
end

function globals.rawget(target, key)
  check_type(target, 1, "rawget", "table")
  return rawget(contents_by_proxy[target] or target, key)
end

function globals.rawset(target, key, value)
  check_writable(target, "rawset")
  sandbox.check_store(key, value)
  return rawset(target, key, value)
end

function globals.setmetatable(target, ...)
  check_writable(target, "setmetatable")
  return setmetatable(target, ...)
end

function globals.select(index, ...)
  if index == "#" then return select("#", ...) end
  return select(check_integer(index, 1, "select"), ...)
end

function globals.unpack(list, first, last)
  check_type(list, 1, "unpack", "table")
  first, last = check_integer(first, 2, "unpack", 1), check_integer(last, 3, "unpack", #list)
  if first > last then return end
  -- Lua's own check overflows (CVE-2025-46817).
  if last - first >= MAX_UNPACKED_COUNT then raise("too many results to unpack") end
  charge(2 * (last - first))
  return unpack(list, first, last)
end

function globals.tonumber(value, base)
  if base == nil then
    if environment["(has_long_strings)"] then charge_string(value) end
    return tonumber(value)
  end
  value = check_string(value, 1, "tonumber")
  charge_string(value)
  return tonumber(value, check_integer(base, 2, "tonumber"))
end

function globals.tostring(value)
  local value_type = type(value)
  if value_type == "string" then return value end
  if value_type == "number" then return sandbox.format_number(value) end
  if value_type == "boolean" or value == nil then return tostring(value) end
  if value_type == "userdata" then return "userdata: (nil)" end
  local metatable = get_metatable(value)
  local handler = metatable and rawget(metatable, "__tostring")
  if handler ~= nil then return (handler(value)) end
  -- Objects are numbered in place of their addresses.
  local run = sandbox.run
  if not run.object_numbers then run.object_numbers, run.object_count = {}, 0 end
  if not run.object_numbers[value] then
    run.object_count = run.object_count + 1
    run.object_numbers[value] = run.object_count
  end
  return format("%s: 0x%08x", value_type, run.object_numbers[value])
end

function globals.error(message, level)
  level = check_integer(level, 2, "error", 1)
  if level > 0 and (type(message) == "string" or type(message) == "number") then
    message = check_string(message, 1, "error")
    sandbox.reserve_string(#message)
    if level == 1 then raise(message) end
    charge(level < 20000 and level or 20000)
    error(message, level < 20000 and level + 1 or 0)
  end
  error(message, 0)
end

function globals.assert(condition, ...)
  if condition then return condition, ... end
  local message = ...
  message = message == nil and "assertion failed!" or check_string(message, 2, "assert")
  sandbox.reserve_string(#message)
  raise(message)
end

function globals.pcall(...)
  return finish_pcall(pcall(...))
end

function globals.xpcall(body, handler)
  return finish_protected_call(xpcall(body, function(failure)
    if sandbox.get_abort_reason() then return failure end
    return (handler(failure))
  end))
end

-- The collector's state differs between replicas, so a script can neither see nor change it.
function globals.collectgarbage()
  return 0
end
globals.gcinfo = globals.collectgarbage

function globals.loadstring(source, chunk_name)
  source = check_string(source, 1, "loadstring")
  chunk_name = chunk_name == nil and source or check_string(chunk_name, 2, "loadstring")
  charge(COMPILE_UNITS + COMPILE_UNITS_PER_BYTE * (#source + #chunk_name))
  local bytecode, message = host.compile(source, chunk_name)
  if message then return nil, message end
  if not bytecode then sandbox.abort("host") end
  sandbox.charge_bytes(#bytecode)
  return setfenv(loadstring(bytecode) or sandbox.abort("memory"), environment)
end

function globals.load(read_part, chunk_name)
  check_type(read_part, 1, "load", "function")
  local parts = {}
  for part in read_part do
    if part == "" then break end
    if type(part) ~= "string" then return nil, "reader function must return a string" end
    parts[#parts + 1] = part
  end
  return globals.loadstring(sandbox.join_strings(parts), chunk_name or "=(load)")
end

local coroutine = {status = native.coroutine.status, yield = native.coroutine.yield}

function coroutine.create(body)
  if type(body) ~= "function" or getinfo(body, "S").what == "C" then
    sandbox.raise_argument_error(1, "create", "Lua function expected")
  end
  charge(COROUTINE_UNITS)
  return create(body)
end

function coroutine.resume(thread, ...)
  -- Lua exits the process if it cannot grow the stack of `thread` for the arguments.
  sandbox.check_memory()
  return finish_protected_call(resume(thread, ...))
end

function coroutine.running()
  local thread = running()
  return thread ~= sandbox.thread and thread or nil
end

local function finish_wrapped_call(is_ok, ...)
  if is_ok then return ... end
  globals.error((...))
end

function coroutine.wrap(body)
  local thread = coroutine.create(body)
  return function(...) return finish_wrapped_call(coroutine.resume(thread, ...)) end
end

-- The clock advances with the script's work, which is the same on every replica.
local function read_clock()
  return sandbox.get_used_units() * SECONDS_PER_UNIT
end

globals.coroutine, globals.os = make_read_only(coroutine), make_read_only({clock = read_clock})
globals._G = make_read_only(globals)
setmetatable(globals, {__index = raise_missing_global})
setmetatable(environment, {__index = globals})

sandbox.globals, sandbox.make_read_only = globals, make_read_only
sandbox.check_writable, sandbox.raise_missing_global = check_writable, raise_missing_global
