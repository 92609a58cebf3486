-- The `bit` library: the operations of Lua BitOp on signed 32-bit integers.

local native, sandbox = ...
local select = native.select
local floor, huge, ldexp = native.math.floor, native.math.huge, native.math.ldexp

local MODULUS = 2 ^ 32

local library = {}

-- The AND of two 4-bit numbers `a` and `b` is at index `16 * a + b + 1`.
local NIBBLE_AND = {}
for index = 0, 255 do
  local a, b, result = floor(index / 16), index % 16, 0
  for shift = 0, 3 do
    result = result + ldexp(floor(ldexp(a, -shift)) * floor(ldexp(b, -shift)) % 2, shift)
  end
  NIBBLE_AND[index + 1] = result
end

local function check_bits(value, index, function_name)
  local number = sandbox.check_number(value, index, function_name)
  return number > -huge and number < huge and sandbox.round_to_even(number) % MODULUS or 0
end

local function to_signed(bits)
  bits = bits % MODULUS
  return bits >= MODULUS / 2 and bits - MODULUS or bits
end

local function compute_and(a, b)
  local result, scale = 0, 1
  while a > 0 and b > 0 do
    local a_nibble, b_nibble = a % 16, b % 16
    result = result + NIBBLE_AND[16 * a_nibble + b_nibble + 1] * scale
    a, b, scale = (a - a_nibble) / 16, (b - b_nibble) / 16, scale * 16
  end
  return result
end

local function define_reduction(name, combine)
  library[name] = function(...)
    local values = {...}
    local result = check_bits(values[1], 1, name)
    for index = 2, select("#", ...) do
      result = combine(result, check_bits(values[index], index, name))
    end
    return to_signed(result)
  end
end

local function define_shift(name, shift)
  library[name] = function(value, count)
    return to_signed(shift(check_bits(value, 1, name), check_bits(count, 2, name) % 32))
  end
end

local function rotate_left(bits, count)
  return ldexp(bits, count) % MODULUS + floor(ldexp(bits, count - 32))
end

define_reduction("band", compute_and)
define_reduction("bor", function(a, b) return a + b - compute_and(a, b) end)
define_reduction("bxor", function(a, b) return a + b - 2 * compute_and(a, b) end)
define_shift("lshift", ldexp)
define_shift("rshift", function(bits, count) return floor(ldexp(bits, -count)) end)
define_shift("arshift", function(bits, count) return floor(ldexp(to_signed(bits), -count)) end)
define_shift("rol", rotate_left)
define_shift("ror", function(bits, count) return rotate_left(bits, 32 - count) end)

function library.tobit(value)
  return to_signed(check_bits(value, 1, "tobit"))
end

function library.bnot(value)
  return to_signed(-1 - check_bits(value, 1, "bnot"))
end

function library.bswap(value)
  local data = native.string.reverse(sandbox.encode_integer(check_bits(value, 1, "bswap"), 4))
  return sandbox.decode_integer(data, 1, 4, true)
end

function library.tohex(value, digit_count)
  local bits = check_bits(value, 1, "tohex")
  digit_count = digit_count == nil and 8 or to_signed(check_bits(digit_count, 2, "tohex"))
  local digits = native.string.format(digit_count < 0 and "%08X" or "%08x", bits)
  return native.string.sub(digits, 9 - native.math.min(native.math.abs(digit_count), 8))
end

sandbox.globals.bit = sandbox.make_read_only(library)
