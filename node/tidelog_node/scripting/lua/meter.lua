-- Counts a script's work and memory, and defines the globals that instrumented bytecode uses.
--
-- Each module receives Lua's own globals as `native`, and the table that the modules share as
-- `sandbox`. The collector is always stopped: its timing would affect the order of table keys.

local native, sandbox = ...
local collectgarbage, error, select, tonumber, type =
  native.collectgarbage, native.error, native.select, native.tonumber, native.type
local floor, max = native.math.floor, native.math.max
local getinfo, get_metatable = native.debug.getinfo, native.debug.getmetatable
local rawget = native.rawget
local environment, host, limits = sandbox.environment, sandbox.host, sandbox.limits

-- The limits are checked, and the node may serve its peers, after this many units of work.
local SLICE_UNITS = 20000
local BYTES_PER_UNIT = 4
local MAX_SHORT_STRING_BYTES = limits.max_short_string_bytes
local MAX_VALUE_COUNT = 8000
local MAX_SEARCHED_LEVELS = 2500
local COLLECTION_STEP_KIB = 256
local COLLECTION_STEP_UNITS = 200000
local MEMORY_ERROR = "not enough memory"
local READ_ONLY_ERROR = "Attempt to modify a readonly table"
-- A table hashes these by value. It hashes the other types by address.
local IS_VALUE_TYPE = {string = true, number = true, boolean = true, ["nil"] = true}

-- Why the script was aborted: "work", "memory", "depth" or "host". No `pcall` can catch that.
local abort_reason
local used_units, max_units, deleted_key_count
local base_kib, collection_threshold_bytes

local function abort(reason)
  abort_reason = abort_reason or reason
  environment["(fuel)"] = -1
  error("the script was aborted", 0)
end

local function get_memory_bytes()
  return (collectgarbage("count") - base_kib) * 1024
end

-- Runs one whole collection, in steps. No other Lua code runs between them.
local function collect_garbage()
  repeat
    local is_finished = collectgarbage("step", COLLECTION_STEP_KIB)
    collectgarbage("stop")
    host.report_work(COLLECTION_STEP_UNITS)
  until is_finished
end

local function check_memory()
  local size_bytes = get_memory_bytes()
  if size_bytes <= collection_threshold_bytes then return end
  if limits.is_shared then abort("memory") end
  used_units = used_units + size_bytes / BYTES_PER_UNIT
  collect_garbage()
  size_bytes = get_memory_bytes()
  if size_bytes > limits.max_memory_bytes then abort("memory") end
  collection_threshold_bytes = max(limits.collection_threshold_bytes, size_bytes * 1.5)
end

-- Any call here can overflow the stack, which a script can catch. The fuel is therefore restored
-- last, so that the frame which catches the error repeats the checks.
local function refuel()
  if abort_reason then abort(abort_reason) end
  local units = SLICE_UNITS - environment["(fuel)"]
  if used_units + units > max_units then abort("work") end
  if not host.report_work(units) then abort("host") end
  check_memory()
  used_units = used_units + units
  environment["(fuel)"] = SLICE_UNITS
end

local function charge(units)
  local fuel = environment["(fuel)"] - units
  environment["(fuel)"] = fuel
  if fuel < 0 then refuel() end
end

-- Call it for every string that is created or scanned.
local function charge_bytes(size_bytes)
  if size_bytes > MAX_SHORT_STRING_BYTES then
    environment["(has_long_strings)"] = true
    charge(size_bytes / BYTES_PER_UNIT)
  end
end

local function charge_string(value)
  if type(value) == "string" and #value > MAX_SHORT_STRING_BYTES then charge_bytes(#value) end
end

-- Call it before building a string of `size_bytes`.
local function reserve_string(size_bytes)
  if size_bytes > limits.max_string_bytes then abort("memory") end
  charge_bytes(size_bytes)
end

-- Returns the debug information of the innermost frame from `level` that is not the sandbox's.
local function find_caller(level, skips_native_frames)
  for index = level + 1, level + MAX_SEARCHED_LEVELS do
    charge(50 + index)
    local frame = getinfo(index, "Sl")
    if not frame then return nil end
    if frame.source ~= "=sandbox" and frame.what ~= "tail"
        and not (skips_native_frames and frame.what == "C") then
      return frame
    end
  end
end

-- Raises `message` with the position of the script's call, as a C function would.
local function raise(message)
  local frame = find_caller(2)
  if frame and frame.currentline > 0 then
    message = frame.short_src .. ":" .. frame.currentline .. ": " .. message
  end
  error(message, 0)
end

local function check_store(key, value)
  if not IS_VALUE_TYPE[type(key)] then
    raise("a " .. type(key) .. " cannot be a table key; use a string, a number or a boolean")
  end
  if value == nil then deleted_key_count = deleted_key_count + 1 end
end

local function reject_write()
  raise(READ_ONLY_ERROR)
end

-- Implements an arithmetic operator with `compute`, following Lua's coercions and metamethods.
local function apply_operator(left, right, event, compute)
  charge_string(left)
  charge_string(right)
  local left_number, right_number = tonumber(left), tonumber(right)
  if left_number and right_number then return compute(left_number, right_number) end
  local handler = rawget(get_metatable(left) or IS_VALUE_TYPE, event)
    or rawget(get_metatable(right) or IS_VALUE_TYPE, event)
  if handler then return (handler(left, right)) end
  if left_number then left = right end
  raise("attempt to perform arithmetic on a " .. type(left) .. " value")
end

-- Some C compilers fuse the multiplication and the subtraction of Lua's own `%`.
local function compute_modulo(left, right)
  if type(left) == "number" and type(right) == "number" then
    return left - floor(left / right) * right
  end
  return apply_operator(left, right, "__mod", compute_modulo)
end

environment["(refuel)"] = refuel
environment["(charge_string)"] = charge_string
environment["(check_store)"] = check_store
environment["(reject_write)"] = reject_write
environment["(modulo)"] = compute_modulo

environment["(power)"] = function(left, right)
  if left == limits.power_identity then return right end
  return apply_operator(left, right, "__pow", sandbox.compute_power)
end

environment["(enable_long_strings)"] = function()
  environment["(has_long_strings)"] = true
end

environment["(add_length)"] = function(total_bytes, value)
  if type(value) ~= "string" then return total_bytes end
  total_bytes = total_bytes + #value
  if total_bytes > limits.max_string_bytes then abort("memory") end
  charge_bytes(#value)
  return total_bytes
end

environment["(charge_values)"] = function(...)
  local count = select("#", ...)
  if count > MAX_VALUE_COUNT then raise("stack overflow") end
  charge(count)
end

-- Call it with the first two results of a protected call.
function sandbox.propagate_abort(is_ok, message)
  if is_ok then return end
  if abort_reason or message == MEMORY_ERROR then abort("memory") end
  charge(100)
  charge_string(message)
end

function sandbox.get_abort_reason(message)
  return abort_reason or message == MEMORY_ERROR and "memory"
end

-- `next` skips the slots of deleted keys, of which one table may have all.
function sandbox.charge_traversal()
  if deleted_key_count > 256 then charge(floor(deleted_key_count / 64)) end
end

function sandbox.get_used_units()
  return used_units + SLICE_UNITS - environment["(fuel)"]
end

function sandbox.reset_meter(max_work_units)
  abort_reason, used_units, max_units, deleted_key_count = nil, 0, max_work_units, 0
  collection_threshold_bytes = limits.collection_threshold_bytes
  environment["(fuel)"] = SLICE_UNITS
  environment["(has_long_strings)"] = false
end

-- Memory is measured from here on, which excludes the sandbox and lupa's own objects.
function sandbox.finish_loading()
  collectgarbage("collect")
  collectgarbage("stop")
  base_kib = collectgarbage("count")
end

sandbox.abort, sandbox.raise, sandbox.find_caller = abort, raise, find_caller
sandbox.charge, sandbox.charge_bytes, sandbox.charge_string = charge, charge_bytes, charge_string
sandbox.reserve_string, sandbox.check_store = reserve_string, check_store
sandbox.reject_write, sandbox.read_only_error = reject_write, READ_ONLY_ERROR
sandbox.check_memory, sandbox.collect_garbage = check_memory, collect_garbage

base_kib = 0
sandbox.reset_meter(native.math.huge)
