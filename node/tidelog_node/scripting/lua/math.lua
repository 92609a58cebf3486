-- The `math` library, with results that do not depend on the C library or the processor.

local native, sandbox = ...
local math, select = native.math, native.select
local floor, huge = math.floor, math.huge
local check_integer, check_number = sandbox.check_integer, sandbox.check_number

local EXACT_LIMIT = 2 ^ 53
local HALF_STATE = 2 ^ 24
local RANDOM_MAX = 2147483647
local ROUNDED_FUNCTION_UNITS = 20000

local library = {huge = huge, pi = math.pi}

-- IEEE 754 defines the result of these exactly.
for _, name in native.ipairs({"abs", "ceil", "deg", "floor", "frexp", "modf", "rad", "sqrt"}) do
  local compute = math[name]
  library[name] = function(x) return compute(check_number(x, 1, name)) end
end

function library.fmod(x, y)
  sandbox.charge(100)
  return math.fmod(check_number(x, 1, "fmod"), check_number(y, 2, "fmod"))
end
library.mod = library.fmod

function library.ldexp(x, exponent)
  return math.ldexp(check_number(x, 1, "ldexp"), check_integer(exponent, 2, "ldexp"))
end

local function find_extreme(name, sign, ...)
  local values = {...}
  local result = check_number(values[1], 1, name)
  for index = 2, select("#", ...) do
    local value = check_number(values[index], index, name)
    if value * sign > result * sign then result = value end
  end
  return result
end

function library.max(...) return find_extreme("max", 1, ...) end
function library.min(...) return find_extreme("min", -1, ...) end

local function is_finite_nonzero(x)
  return x ~= 0 and x > -huge and x < huge
end

-- C libraries agree on zeros, infinities and NaN, but not on the last bit of other results.
local function compute_rounded(name, x, y)
  local estimate = math[name](x, y)
  if not (is_finite_nonzero(estimate) and is_finite_nonzero(x) and is_finite_nonzero(y or 1)) then
    return estimate
  end
  sandbox.charge(ROUNDED_FUNCTION_UNITS)
  return sandbox.host.compute_math(name, x, y) or sandbox.abort("host")
end

for _, name in native.ipairs({
  "acos", "asin", "atan", "cos", "cosh", "exp", "log", "log10", "sin", "sinh", "tan", "tanh",
}) do
  library[name] = function(x) return compute_rounded(name, check_number(x, 1, name)) end
end

function library.atan2(y, x)
  return compute_rounded("atan2", check_number(y, 1, "atan2"), check_number(x, 2, "atan2"))
end

local function compute_power(base, exponent)
  if exponent == floor(exponent) then
    if base == 2 and exponent > -2000 and exponent < 2000 then return math.ldexp(1, exponent) end
    if exponent == 2 then return base * base end
    if base == floor(base) and exponent >= 0 and exponent <= 53 then
      local result = 1
      for _ = 1, exponent do result = result * base end
      if result > -EXACT_LIMIT and result < EXACT_LIMIT then return result end
    end
  end
  return compute_rounded("pow", base, exponent)
end

function library.pow(base, exponent)
  return compute_power(check_number(base, 1, "pow"), check_number(exponent, 2, "pow"))
end

-- The state is the two halves of the 48 bits of POSIX's lrand48, which Redis uses too.
local function set_seed(seed)
  seed = seed % 2 ^ 32
  sandbox.run.random_state = {floor(seed / 256), seed % 256 * 65536 + 0x330E}
end

local function draw_fraction()
  if not sandbox.run.random_state then
    set_seed(sandbox.host.draw_seed() or sandbox.abort("host"))
  end
  local state = sandbox.run.random_state
  local high, low = state[1] * 0xECE66D + state[2] * 0x5DE, state[2] * 0xECE66D + 0xB
  state[1], state[2] = (high + floor(low / HALF_STATE)) % HALF_STATE, low % HALF_STATE
  return (state[1] * 128 + floor(state[2] / 2 ^ 17)) % RANDOM_MAX / RANDOM_MAX
end

function library.random(...)
  local fraction, argument_count = draw_fraction(), select("#", ...)
  if argument_count == 0 then return fraction end
  if argument_count > 2 then sandbox.raise("wrong number of arguments") end
  local low, high = ...
  low = check_integer(low, 1, "random")
  if argument_count == 1 then
    low, high = 1, low
  else
    high = check_integer(high, 2, "random")
  end
  if low > high then sandbox.raise_argument_error(argument_count, "random", "interval is empty") end
  return floor(fraction * (high - low + 1)) + low
end

function library.randomseed(seed)
  seed = check_number(seed, 1, "randomseed")
  set_seed(is_finite_nonzero(seed) and sandbox.truncate_number(seed) or 0)
end

sandbox.compute_power = compute_power
sandbox.globals.math = sandbox.make_read_only(library)
