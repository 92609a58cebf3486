local token = redis.call("get", KEYS[1])
-- The behaviour of redis-py's lock scripts, which a client may call by SHA-1 without loading them.
-- A line that sets `action` and `ignores_zero_ttl` precedes this file. As in redis-py, the GET is
-- then on line 2, which a WRONGTYPE error reports.
if token ~= ARGV[1] then return 0 end
if action == "RELEASE" then return redis.call("del", KEYS[1]) end
local ttl_ms = ARGV[2]
if action == "EXTEND" then
  local remaining_ms = redis.call("pttl", KEYS[1])
  if remaining_ms < 0 then return 0 end
  if ARGV[3] == "0" then ttl_ms = ttl_ms + remaining_ms end
end
if not ignores_zero_ttl or tonumber(ttl_ms) > 0 then redis.call("pexpire", KEYS[1], ttl_ms) end
return 1
