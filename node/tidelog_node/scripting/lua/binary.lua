-- Converts numbers to and from big-endian bytes, for `struct` and `cmsgpack`.

local native, sandbox = ...
local byte, char = native.string.byte, native.string.char
local floor, frexp, huge, ldexp =
  native.math.floor, native.math.frexp, native.math.huge, native.math.ldexp

-- The widths of the IEEE 754 formats, by their size in bytes.
local FRACTION_BITS = {[4] = 23, [8] = 52}
local EXPONENT_BITS = {[4] = 8, [8] = 11}
-- The number of fraction bits in the first two bytes is 16 minus the sign and exponent bits.
local HEAD_BYTES = 2

local function round_to_even(number)
  if number >= 2 ^ 52 or number <= -2 ^ 52 then return number end
  local magic = number < 0 and -2 ^ 52 or 2 ^ 52
  return number + magic - magic
end

-- Returns the low `size` bytes of `integer`, in two's complement.
local function encode_integer(integer, size)
  local result = ""
  for _ = 1, size do
    result, integer = char(integer % 256) .. result, floor(integer / 256)
  end
  return result
end

local function decode_integer(data, index, size, is_signed)
  local integer = byte(data, index)
  if is_signed and integer >= 128 then integer = integer - 256 end
  -- Adding the last four bytes at once rounds a 64-bit integer only once.
  local low, scale = 0, 1
  for offset = 1, size - 1 do
    if offset < size - 4 then
      integer = integer * 256 + byte(data, index + offset)
    else
      low, scale = low * 256 + byte(data, index + offset), scale * 256
    end
  end
  return integer * scale + low
end

function sandbox.encode_float(number, size)
  local fraction_bits, exponent_bits = FRACTION_BITS[size], EXPONENT_BITS[size]
  local max_exponent, implicit_bit = ldexp(1, exponent_bits) - 1, ldexp(1, fraction_bits)
  local bias = (max_exponent - 1) / 2
  local sign, exponent, fraction = 0, max_exponent, 0
  if number < 0 or 1 / number < 0 then sign, number = 1, -number end
  if number ~= number then
    fraction = implicit_bit / 2
  elseif number < huge then
    local _, power = frexp(number)
    exponent = number == 0 and 1 or power - 1 + bias
    if exponent < 1 then exponent = 1 end
    fraction = round_to_even(ldexp(number, fraction_bits + bias - exponent))
    -- This makes a subnormal's exponent 0, and carries a fraction that was rounded up.
    exponent, fraction = exponent - 1 + floor(fraction / implicit_bit), fraction % implicit_bit
    if exponent >= max_exponent then exponent, fraction = max_exponent, 0 end
  end
  local tail_size = size - HEAD_BYTES
  local head = sign * 32768 + ldexp(exponent, 15 - exponent_bits)
    + floor(ldexp(fraction, -8 * tail_size))
  return encode_integer(head, HEAD_BYTES) .. encode_integer(fraction, tail_size)
end

function sandbox.decode_float(data, index, size)
  local fraction_bits, exponent_bits = FRACTION_BITS[size], EXPONENT_BITS[size]
  local max_exponent, head_scale = ldexp(1, exponent_bits) - 1, ldexp(1, 15 - exponent_bits)
  local head, tail_size = decode_integer(data, index, HEAD_BYTES), size - HEAD_BYTES
  local sign, exponent = head >= 32768 and -1 or 1, floor(head % 32768 / head_scale)
  local fraction = ldexp(head % head_scale, 8 * tail_size)
    + decode_integer(data, index + HEAD_BYTES, tail_size)
  if exponent == max_exponent then return fraction == 0 and sign * huge or huge - huge end
  if exponent == 0 then exponent = 1 else fraction = fraction + ldexp(1, fraction_bits) end
  return sign * ldexp(fraction, exponent - (max_exponent - 1) / 2 - fraction_bits)
end

sandbox.round_to_even = round_to_even
sandbox.encode_integer, sandbox.decode_integer = encode_integer, decode_integer
