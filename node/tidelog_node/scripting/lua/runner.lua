-- Runs a script or a function from its arguments to its result. The host calls only this module.

local native, sandbox = ...
local next, type, rawget, xpcall = native.next, native.type, native.rawget, native.xpcall
local select, unpack = native.select, native.unpack
local create, resume, yield =
  native.coroutine.create, native.coroutine.resume, native.coroutine.yield
local globals, redis_api, reset_meter = sandbox.globals, sandbox.redis_api, sandbox.reset_meter

local MAX_SHORT_STRING_BYTES = sandbox.limits.max_short_string_bytes
-- A stack overflow changes the depth of the thread's next one. It takes 16,384 frames, and each
-- costs more than four units, so a run with less work has left its thread as a new one would be.
local MAX_THREAD_REUSE_UNITS = 65536

-- Returns the text of an error, and the position at which the script raised it.
local function describe_failure(failure)
  if sandbox.get_abort_reason() then return failure end
  local text
  if type(failure) == "table" then
    text = rawget(failure, "err")
    if type(text) ~= "string" then text = "ERR unknown error" end
  else
    text = "ERR " .. globals.tostring(failure)
  end
  local frame = sandbox.find_caller(2, true)
  return {text, frame and frame.source .. ":" .. frame.currentline}
end

local function run_library(chunk, function_name, keys, arguments)
  local registry = function_name == "" and {names = {}, descriptions = {}}
    or {called_name = function_name, callback = false}
  globals.redis, sandbox.registry = sandbox.loading_api, registry
  chunk()
  globals.redis, sandbox.registry = redis_api, false
  return registry.descriptions or (registry.callback(keys, arguments))
end

-- Returns a result that is one token, or else a list of a status and its details.
-- `key_count` is nil if the keys and the arguments arrive as tokens instead of in `...`.
local function run_in_thread(chunk, function_name, size_bytes, key_count, ...)
  local keys, arguments
  if key_count then
    if size_bytes > MAX_SHORT_STRING_BYTES then sandbox.charge_bytes(size_bytes) end
    keys, arguments = {...}, {select(key_count + 1, ...)}
    for index = #keys, key_count + 1, -1 do keys[index] = nil end
  else
    keys, arguments = unpack(sandbox.decode_tokens())
  end
  local is_ok, result
  if function_name then
    is_ok, result = xpcall(
      function() return run_library(chunk, function_name, keys, arguments) end, describe_failure)
  else
    globals.KEYS, globals.ARGV = keys, arguments
    is_ok, result = xpcall(chunk, describe_failure)
  end
  local result_type = type(result)
  if is_ok then
    if result_type == "string" or result_type == "number" then return result end
    if result == nil then return false end
    return nil, {"ok", sandbox.send_result(result, sandbox.run.resp_version == 3)}
  end
  sandbox.propagate_abort(is_ok, result)
  -- The handler itself fails after a stack overflow.
  if result_type ~= "table" then result = {"ERR " .. result} end
  return nil, {"error", result[1], result[2] or ""}
end

local last_token, last_outcome

local function serve_runs()
  while true do last_token, last_outcome = run_in_thread(yield()) end
end

local function load_chunk(bytecode)
  return native.setfenv(native.assert(native.loadstring(bytecode)), sandbox.environment)
end

-- Returns the result if it is one token. Otherwise it returns "ok" and the last chunk of the
-- result, "error" and what `describe_failure` returns, or "abort" and the reason.
-- The arguments after `max_work_units` are those of `run_in_thread`. `function_name` is nil for a
-- script, and empty to describe the functions of a library.
local function run_chunk(max_work_units, ...)
  reset_meter(max_work_units)
  if not sandbox.thread then
    local thread = create(serve_runs)
    if not resume(thread) then return "abort", "memory" end
    sandbox.thread = thread
  end
  -- The libraries keep whatever a script can change in `sandbox.run`.
  if next(sandbox.run) then sandbox.run = {} end
  local is_ok, message = resume(sandbox.thread, ...)
  local token, outcome = last_token, last_outcome
  last_token, last_outcome = nil, nil
  globals.KEYS, globals.ARGV, globals.redis, sandbox.registry = false, false, redis_api, false
  if not is_ok or sandbox.get_used_units() > MAX_THREAD_REUSE_UNITS then sandbox.thread = false end
  if outcome then return unpack(outcome) end
  if is_ok then return token end
  local abort_reason = sandbox.get_abort_reason(message)
  reset_meter(native.math.huge)
  sandbox.discard_tokens()
  return "abort", abort_reason or native.error(message, 0)
end

local function collect_garbage()
  sandbox.run = {}
  sandbox.collect_garbage()
end

-- These keys are never deleted, as that would make the order of `pairs(_G)` depend on history.
globals.KEYS, globals.ARGV, globals.redis = false, false, redis_api
sandbox.run, sandbox.thread, sandbox.registry = {}, false, false
sandbox.finish_loading()
return load_chunk, run_chunk, collect_garbage
