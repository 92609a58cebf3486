-- Searches strings. C cannot be interrupted, so it gets only searches whose worst case is small.

local native, sandbox = ...
local max, unpack = native.math.max, native.unpack
local byte, find, gsub, sub =
  native.string.byte, native.string.find, native.string.gsub, native.string.sub
local charge, charge_bytes, raise = sandbox.charge, sandbox.charge_bytes, sandbox.raise

-- The most byte comparisons that one search in C may need.
local MAX_NATIVE_STEPS = 2 ^ 18
local STEPS_PER_UNIT = 16
local WINDOW_BYTES = 4096
local PREFIX_BYTES = 32
local MAX_CAPTURE_COUNT = 32
local MAX_DEPTH = 200
local UNFINISHED, POSITION = -1, -2
local PERCENT, CARET, DOLLAR, OPEN, CLOSE, OPEN_SET, CLOSE_SET = byte("%^$()[]", 1, -1)
local STAR, PLUS, MINUS, QUESTION, LETTER_B, LETTER_F, ZERO, NINE = byte("*+-?bf09", 1, -1)

-- Returns the index after the bytes from `index` that match `run_pattern`, such as "^%d*".
local function skip_run(subject, index, run_pattern)
  local window_bytes = 64
  while true do
    local _, length = find(sub(subject, index, index + window_bytes - 1), run_pattern)
    charge(length * #run_pattern / 4)
    index = index + length
    if length < window_bytes then return index end
    window_bytes = #run_pattern < 256 and WINDOW_BYTES or window_bytes
  end
end

local function find_plain(subject, text, index)
  if (#subject - index) * #text <= MAX_NATIVE_STEPS then
    local first, last = find(subject, text, index, true)
    charge(((first or #subject + 1) - index) * (16 + #text) / 64)
    return first, last
  end
  local prefix = sub(text, 1, PREFIX_BYTES)
  local window_bytes = 64
  while index + #text - 1 <= #subject do
    local offset = find(sub(subject, index, index + window_bytes + #prefix - 2), prefix, 1, true)
    charge(window_bytes / 4)
    if offset then
      index = index + offset - 1
      charge_bytes(#text)
      if sub(subject, index, index + #text - 1) == text then return index, index + #text - 1 end
      index = index + 1
    else
      index, window_bytes = index + window_bytes, WINDOW_BYTES
    end
  end
end

-- Returns the index after the character class that starts at `index`.
local function find_class_end(pattern, index)
  local code = byte(pattern, index)
  if code == PERCENT then
    if index == #pattern then raise("malformed pattern (ends with '%')") end
    return index + 2
  end
  index = index + 1
  if code ~= OPEN_SET then return index end
  if byte(pattern, index) == CARET then index = index + 1 end
  repeat
    if index > #pattern then raise("malformed pattern (missing ']')") end
    index = index + (byte(pattern, index) == PERCENT and 2 or 1)
  until byte(pattern, index) == CLOSE_SET
  return index + 1
end

-- Returns the item that starts at `index`, and the index after it.
local function parse_item(pattern, index)
  local code, next_code = byte(pattern, index, index + 1)
  if code == OPEN and next_code == CLOSE then return {opens = POSITION}, index + 2 end
  if code == OPEN then return {opens = UNFINISHED}, index + 1 end
  if code == CLOSE then return {closes = true}, index + 1 end
  if code == DOLLAR and not next_code then return {is_end = true}, index + 1 end
  if code == PERCENT and next_code == LETTER_B then
    local left, right = byte(pattern, index + 2, index + 3)
    if not right then raise("unbalanced pattern") end
    return {left = left, right = right}, index + 4
  end
  if code == PERCENT and next_code == LETTER_F then
    if byte(pattern, index + 2) ~= OPEN_SET then raise("missing '[' after '%f' in pattern") end
    local stop = find_class_end(pattern, index + 2)
    return {frontier = "^" .. sub(pattern, index + 2, stop - 1)}, stop
  end
  if code == PERCENT and next_code and next_code >= ZERO and next_code <= NINE then
    return {reference = next_code - ZERO}, index + 2
  end
  local stop = find_class_end(pattern, index)
  local item = {class = code == DOLLAR and "^%$" or "^" .. sub(pattern, index, stop - 1)}
  local suffix = byte(pattern, stop)
  if suffix == STAR or suffix == PLUS or suffix == MINUS or suffix == QUESTION then
    item.quantifier = suffix
    return item, stop + 1
  end
  return item, stop
end

local function matches_class(subject, index, class)
  if #class > 16 then charge(#class) end
  return find(subject, class, index)
end

local function skip_balanced(subject, index, left, right)
  if byte(subject, index) ~= left then return nil end
  local depth = 1
  for position = index + 1, #subject do
    local code = byte(subject, position)
    if code == right then
      depth = depth - 1
      if depth == 0 then return position + 1 end
    elseif code == left then
      depth = depth + 1
    end
  end
end

local function skip_reference(search, index, number)
  local length = number >= 1 and number <= search.capture_count and search.lengths[number]
  if not length or length == UNFINISHED then raise("invalid capture index") end
  if length == POSITION then return nil end
  local subject, start = search.subject, search.starts[number]
  charge_bytes(2 * length)
  return sub(subject, index, index + length - 1) == sub(subject, start, start + length - 1)
    and index + length
end

local function is_frontier(subject, index, class)
  local previous = index > 1 and sub(subject, index - 1, index - 1) or "\0"
  local current = index <= #subject and sub(subject, index, index) or "\0"
  return not matches_class(previous, 1, class) and matches_class(current, 1, class)
end

local match_items

local function match_capture(search, index, item_index, depth)
  local item, number = search.items[item_index], search.capture_count
  if item.opens then
    if number == MAX_CAPTURE_COUNT then raise("too many captures") end
    search.starts[number + 1], search.lengths[number + 1] = index, item.opens
    search.capture_count = number + 1
    local stop = match_items(search, index, item_index + 1, depth)
    if not stop then search.capture_count = number end
    return stop
  end
  while number > 0 and search.lengths[number] ~= UNFINISHED do number = number - 1 end
  if number == 0 then raise("invalid pattern capture") end
  search.lengths[number] = index - search.starts[number]
  local stop = match_items(search, index, item_index + 1, depth)
  if not stop then search.lengths[number] = UNFINISHED end
  return stop
end

local function match_repetition(search, index, item_index, depth)
  local subject, item = search.subject, search.items[item_index]
  local quantifier = item.quantifier
  if quantifier == MINUS then
    for start = index, #subject + 1 do
      local stop = match_items(search, start, item_index + 1, depth)
      if stop or not matches_class(subject, start, item.class) then return stop end
    end
  end
  local longest
  if quantifier == QUESTION then
    longest = matches_class(subject, index, item.class) and index + 1 or index
  else
    longest = skip_run(subject, index, item.class .. "*")
  end
  for start = longest, quantifier == PLUS and index + 1 or index, -1 do
    local stop = match_items(search, start, item_index + 1, depth)
    if stop then return stop end
  end
end

-- Returns the index after a match of the items from `item_index` at `index`, or nil.
function match_items(search, index, item_index, depth)
  if depth > MAX_DEPTH then raise("pattern too complex") end
  local subject, items = search.subject, search.items
  while index do
    local item = items[item_index]
    if not item then
      -- Items are parsed on demand, as Lua reports only the errors that a match reaches.
      if search.pattern_index > #search.pattern then return index end
      item, search.pattern_index = parse_item(search.pattern, search.pattern_index)
      items[item_index] = item
    end
    if item.quantifier then
      return match_repetition(search, index, item_index, depth + 1)
    elseif item.class then
      index = matches_class(subject, index, item.class) and index + 1
    elseif item.opens or item.closes then
      return match_capture(search, index, item_index, depth + 1)
    elseif item.left then
      index = skip_balanced(subject, index, item.left, item.right)
    elseif item.reference then
      index = skip_reference(search, index, item.reference)
    elseif item.frontier then
      index = is_frontier(subject, index, item.frontier) and index
    else
      index = index > #subject and index
    end
    item_index = item_index + 1
  end
end

local function get_captures(search)
  local captures = {}
  for number = 1, search.capture_count do
    local start, length = search.starts[number], search.lengths[number]
    if length == UNFINISHED then raise("unfinished capture") end
    charge_bytes(length)
    captures[number] = length == POSITION and start
      or sub(search.subject, start, start + length - 1)
  end
  return unpack(captures)
end

-- Returns an upper bound on the byte comparisons of one search in `length` bytes.
local function estimate_steps(pattern, length)
  if #pattern > 64 then return MAX_NATIVE_STEPS + 1 end
  local _, repetition_count = gsub(pattern, "[*+?-]", "")
  if find(pattern, "%%[b1-9]") then repetition_count = repetition_count + 1 end
  -- Even the empty pattern visits each position.
  local steps = byte(pattern) == CARET and #pattern or max(#pattern, 1) * (length + 1)
  for _ = 1, repetition_count do steps = steps * (length + 2) end
  return steps
end

-- Returns the state for searches of `pattern` in `subject`. As in C, a zero byte ends a pattern.
function sandbox.create_search(subject, pattern)
  charge_bytes(#pattern)
  local zero_index = find(pattern, "\0", 1, true)
  if zero_index then pattern = sub(pattern, 1, zero_index - 1) end
  local is_anchored = byte(pattern) == CARET
  return {
    subject = subject, pattern = pattern, is_anchored = is_anchored,
    items = {}, pattern_index = is_anchored and 2 or 1,
    starts = {}, lengths = {}, capture_count = 0,
  }
end

-- Returns the bounds and the captures of the first match from `index`, like `string.find`.
function sandbox.find_match(search, index)
  for start = index, search.is_anchored and index or #search.subject + 1 do
    search.capture_count = 0
    local stop = match_items(search, start, 1, 0)
    if stop then return start, stop - 1, get_captures(search) end
  end
  return nil
end

-- Charges for a search in `length` bytes and returns true, if C may do it.
function sandbox.try_charge_native_search(pattern, length)
  local steps = estimate_steps(pattern, length)
  if steps > MAX_NATIVE_STEPS then return false end
  charge(steps / STEPS_PER_UNIT)
  return true
end

sandbox.skip_run, sandbox.find_plain = skip_run, find_plain
