-- Sends a script's commands to the host. For speed it is not instrumented, and charges by hand.

local native, sandbox = ...
local error, select, type = native.error, native.select, native.type
local call_host, charge, charge_bytes = sandbox.host.call, sandbox.charge, sandbox.charge_bytes

local CALL_UNITS, ARGUMENT_UNITS = 400, 50
local MAX_CHUNK_LENGTH = sandbox.limits.max_chunk_length
local MAX_SHORT_STRING_BYTES = sandbox.limits.max_short_string_bytes
-- The shapes of `run.py`. The most common replies arrive as plain values instead of as tokens.
local SCALAR, FLAT_ARRAY, STATUS, ERROR = 0, 1, 2, 3

local function report_error(raises_errors, text)
  if raises_errors then error({err = text}) end
  return {err = text}
end

-- `units` is the work of the command itself. Without it, `shape` is the whole reply.
local function receive_reply(raises_errors, shape, units, size_bytes, ...)
  if not units then
    if shape == nil then sandbox.abort("host") end
    return shape
  end
  if units > 0 then charge(units) end
  if size_bytes > MAX_SHORT_STRING_BYTES then charge_bytes(size_bytes) end
  if shape == FLAT_ARRAY then return {...} end
  if shape == STATUS then return {ok = ...} end
  if shape == SCALAR then return ... end
  if shape == ERROR then return report_error(raises_errors, ...) end
  return sandbox.decode_tokens()
end

-- Returns a function that runs a command. `fixed_mode` replaces the RESP version of the reply.
function sandbox.create_command_runner(raises_errors, fixed_mode)
  return function(...)
    local arguments, count, size_bytes = {...}, select("#", ...), 0
    charge(CALL_UNITS + ARGUMENT_UNITS * count)
    if count == 0 then
      return report_error(raises_errors,
        "ERR Please specify at least one argument for this redis lib call")
    end
    for index = 1, count do
      local argument = arguments[index]
      local argument_type = type(argument)
      if argument_type == "string" then
        size_bytes = size_bytes + #argument
      elseif argument_type ~= "number" then
        return report_error(raises_errors,
          "ERR Lua redis lib command arguments must be strings or integers")
      end
    end
    if size_bytes > MAX_SHORT_STRING_BYTES then sandbox.reserve_string(size_bytes) end
    local mode = fixed_mode or sandbox.run.resp_version or 2
    if count <= MAX_CHUNK_LENGTH then return receive_reply(raises_errors, call_host(mode, ...)) end
    return receive_reply(raises_errors, call_host(mode, sandbox.send_tokens(arguments, count)))
  end
end
