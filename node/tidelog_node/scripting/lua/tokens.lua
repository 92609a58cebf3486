-- Converts between Lua values and the flat lists of tokens that `tokens.py` describes.

local native, sandbox = ...
local next, rawget, type, unpack = native.next, native.rawget, native.type, native.unpack
local get_metatable = native.debug.getmetatable
local host, limits, charge_bytes = sandbox.host, sandbox.limits, sandbox.charge_bytes

local MAX_CHUNK_LENGTH = limits.max_chunk_length
local TOKEN_UNITS = 24

local input, input_index

local function accept_chunk(size_bytes, ...)
  if not size_bytes then sandbox.abort("host") end
  charge_bytes(size_bytes)
  input, input_index = {...}, 0
end

local function read_token()
  if input_index == #input then accept_chunk(host.read_chunk()) end
  input_index = input_index + 1
  return input[input_index]
end

local function read_value()
  local token = read_token()
  if token ~= true then return token end
  local kind, payload = read_token(), read_token()
  local result = {}
  if kind == "array" then
    for index = 1, payload do result[index] = read_value() end
  elseif kind == "map" or kind == "set" then
    local contents = {}
    for _ = 1, payload do
      local key = read_value()
      sandbox.check_store(key, true)
      contents[key] = kind == "set" or read_value()
    end
    result[kind] = contents
  elseif kind == "double" then
    result.double = native.tonumber(payload)
  elseif kind == "null" then
    return nil
  else
    result[kind] = payload
  end
  return result
end

-- Returns the value whose tokens the host holds.
function sandbox.decode_tokens()
  accept_chunk(host.read_chunk())
  local value = read_value()
  input = nil
  return value
end

-- Sends all but the last chunk of `tokens` to the host, and returns the last one.
local function send_tokens(tokens, count)
  local first = 1
  while count - first >= MAX_CHUNK_LENGTH do
    sandbox.charge(MAX_CHUNK_LENGTH * TOKEN_UNITS)
    if not host.write_chunk(unpack(tokens, first, first + MAX_CHUNK_LENGTH - 1)) then
      sandbox.abort("host")
    end
    first = first + MAX_CHUNK_LENGTH
  end
  return unpack(tokens, first, count)
end

local output, output_count, output_bytes

local function write_token(token)
  output_count = output_count + 1
  output[output_count] = token
  if type(token) == "string" then output_bytes = output_bytes + #token end
end

local function write_header(kind, payload)
  output[output_count + 1], output[output_count + 2] = true, kind
  output_count = output_count + 2
  write_token(payload)
  return output_count
end

local write_value

local function write_items(items, depth, is_resp3)
  local count_index, count, item = write_header("array", 0), 0, items[1]
  while item ~= nil do
    if type(item) == "string" then
      output_count, output_bytes = output_count + 1, output_bytes + #item
      output[output_count] = item
    else
      write_value(item, depth, is_resp3)
    end
    count = count + 1
    item = items[count + 1]
  end
  output[count_index] = count
end

local function write_pairs(kind, contents, depth, is_resp3)
  local count_index, count = write_header(kind, 0), 0
  sandbox.charge_traversal()
  for key, item in next, contents do
    count = count + 1
    write_value(key, depth, is_resp3)
    if kind == "map" then write_value(item, depth, is_resp3) end
  end
  output[count_index] = count
end

local function copy_without_metatable(source)
  local copy = {}
  sandbox.charge_traversal()
  for key, item in next, source do copy[key] = item end
  return copy
end

local function write_table(value, depth, is_resp3)
  if depth > limits.max_reply_depth then sandbox.abort("depth") end
  if get_metatable(value) then value = copy_without_metatable(value) end
  local verbatim = value.verbatim_string
  if value.err and type(value.err) == "string" then
    write_header("err", value.err)
  elseif value.ok and type(value.ok) == "string" then
    write_header("ok", value.ok)
  elseif value.double and type(value.double) == "number" then
    write_header("double", value.double)
  elseif value.big_number and type(value.big_number) == "string" then
    write_header("big_number", value.big_number)
  elseif verbatim and type(verbatim) == "table" and type(rawget(verbatim, "format")) == "string"
      and type(rawget(verbatim, "string")) == "string" then
    write_header("verbatim_string", verbatim.format)
    write_token(verbatim.string)
  elseif value.map and type(value.map) == "table" then
    write_pairs("map", value.map, depth, is_resp3)
  elseif value.set and type(value.set) == "table" then
    write_pairs("set", value.set, depth, is_resp3)
  else
    write_items(value, depth, is_resp3)
  end
end

function write_value(value, depth, is_resp3)
  local value_type = type(value)
  if value_type == "string" or value_type == "number" then
    if value_type == "string" then output_bytes = output_bytes + #value end
    output_count = output_count + 1
    output[output_count] = value
  elseif value_type == "table" then
    write_table(value, depth + 1, is_resp3)
  elseif value_type == "boolean" and is_resp3 then
    write_header("boolean", value)
  else
    write_token(value == true and 1)
  end
end

-- Returns a script's result as `send_tokens` does. It calls no metamethod.
function sandbox.send_result(value, is_resp3)
  -- The nils allocate room for a small result at once.
  output, output_count, output_bytes = {nil, nil, nil, nil, nil, nil, nil, nil}, 0, 0
  write_value(value, 0, is_resp3)
  if output_bytes > limits.max_memory_bytes then sandbox.abort("memory") end
  charge_bytes(output_bytes)
  local tokens = output
  output = nil
  return send_tokens(tokens, output_count)
end

function sandbox.discard_tokens()
  input, output = nil, nil
end

sandbox.send_tokens = send_tokens
