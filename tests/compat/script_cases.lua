-- One script on each line. Redis and Tidelog must give the same reply to each, with the keys
-- "a" and "b" and the arguments "1" and "two". A line that starts with "=" is a list of expressions,
-- whose values are returned as text.

-- Results
return 1
return 3.99
return -3.99
return 1e300
return 0/0
return 2^53
return "text\0\255"
return true
return false
return nil
return
return {1, "a", {2, {true, false}}, nil, 3}
return {KEYS, ARGV, #KEYS, #ARGV}
return {ok = "FINE\r\nnow"}
return {err = "MY error"}
return {1, {err = "MY inner"}, {ok = "inner"}}
return {double = 3.5}
return {{double = 1e300}, {double = 1/0}, {double = 0.1}, {double = 100}}
return {big_number = "123456789012345678901234567890"}
return {verbatim_string = {format = "md", string = "# text"}}
return {map = {a = 1, b = {2}}}
return {set = {a = true, b = true}}
return setmetatable({}, {__index = function() return 1 end})
return function() end
return cjson.null
local t = {} for i = 1, 1000 do t[i] = {i, tostring(i)} end return t
redis.setresp(3) return {true, false}

-- Errors
error("x")
error("x", 0)
error("x", 2)
error({err = "MY x"})
error({})
error()
error(5)
local function f() error("x", 2) end f()
assert(false, "x")
assert(nil)
return (
return 1 +* 2
return 5 %
return "unfinished
a = 1
return undefined
local t = nil return t.x
local t = {} return t.x.y
local t = {} return "a" .. t.x
local x return 1 + x
return 1 < "2"
return #5
redis.nothing()
string.x = 1
redis.call = nil
rawset(redis, "call", 1)
setmetatable(_G, {})
_G.x = 1
table.insert(string, 1)
getmetatable("").__index = nil
return io
return require
return dofile
return loadfile
return print
return debug
return getfenv
return newproxy
return os.execute
return coroutine.yield()
local function f() return 1 + f() end return (pcall(f))
= pcall(error, "x")
= pcall(function() error("x") end)
= pcall(error, {err = "MY x"})
= xpcall(function() error("x") end, function(message) return "handled " .. message end)
return string.rep()
= pcall(unpack, {}, 1, 1e6)
= pcall(unpack, {}, -2^31 + 1, 2^31 - 1)
= select("#", unpack({}, 1, 7990))

-- The redis table
return redis.call("set", KEYS[1], ARGV[1])
return {redis.call("get", "a"), redis.call("incr", "a"), redis.call("get", "missing")}
redis.call("mset", "a", 0.1, "b", 1e15, "c", 2^63, "d", -1.5e-9) return redis.call("mget", "a", "b", "c", "d")
return redis.call("nope")
return redis.call("get")
return redis.call()
return redis.call("get", {})
return redis.call("get", nil)
return redis.call("multi")
return redis.call("eval", "return 1", 0)
return redis.call("subscribe", "a")
return redis.call("acl", "setuser", "x")
return redis.call("lpush", "a", 1)
return redis.pcall("lpush", "a", 1)
local function f() return redis.call("incrby", "a", "x") end return f()
= pcall(redis.call, "lpush", "a", 1)
= redis.pcall("nope").err, redis.call("ping").ok, redis.call("echo", "x"), #redis.call("time")
redis.call("select", 1) redis.call("set", "a", "other") return redis.call("get", "a")
return redis.call("get", "a")
redis.call("set", "a", "kept") error("x")
return redis.call("get", "a")
local t = {} for i = 1, 3000 do t[i] = i end redis.call("del", "l") redis.call("rpush", "l", unpack(t)) return redis.call("lrange", "l", 0, -1)
redis.call("hset", "h", "f", "v") redis.call("sadd", "s", "m") redis.call("zadd", "z", 1.5, "m")
return {redis.call("hgetall", "h"), redis.call("smembers", "s"), redis.call("zrange", "z", 0, -1, "withscores"), redis.call("zscore", "z", "m")}
redis.setresp(3) return {redis.call("hgetall", "h"), redis.call("smembers", "s"), redis.call("zrange", "z", 0, -1, "withscores"), redis.call("zscore", "z", "m")}
redis.setresp(3) return type(redis.call("get", "missing"))
return {redis.call("blpop", "missing", 0), redis.call("publish", "channel", "x")}
for i = 1, 30 do redis.call("xadd", "x", i .. "-1", "f", i) end return {redis.call("xrange", "x", "-", "+"), redis.call("xrevrange", "x", "+", "-", "count", 20)}
redis.call("xgroup", "create", "x", "g", 0) return redis.call("xreadgroup", "group", "g", "c", "count", 3, "streams", "x", ">")
redis.call("xdel", "x", "2-1") return {redis.call("xreadgroup", "group", "g", "c", "streams", "x", 0), redis.call("xpending", "x", "g"), redis.call("xautoclaim", "x", "g", "d", 0, 0)}
redis.setresp(3) return {redis.call("xread", "count", 1, "streams", "x", 0), redis.call("xinfo", "groups", "x")[1].map.pending}
return redis.error_reply("x")
return redis.error_reply("-MY x")
return redis.error_reply(1)
return redis.status_reply("x")
return redis.status_reply()
= redis.sha1hex(""), redis.sha1hex(1), redis.replicate_commands(), redis.REDIS_VERSION, redis.REPL_ALL
redis.sha1hex()
redis.log(redis.LOG_DEBUG, "a", 1)
redis.log(1)
redis.log(9, "a")
redis.log("a", "a")
redis.setresp(4)
redis.setresp()
redis.set_repl(redis.REPL_ALL)
redis.set_repl(9)
= redis.acl_check_cmd("get", "a")
redis.acl_check_cmd("nope")
redis.acl_check_cmd("get")

-- The language
= 7 % 3, -7 % 3, 5.5 % 2, "7" % 2, 2 ^ 10, 2 ^ -1, -2 ^ 2, 2 ^ 3 ^ 2, 10 ^ 0.5, 7 % -2 ^ 2, "% ^" --[[ % ]] .. [[^]]
= 1 .. 2, 1.5 .. "", "10" + 5, 1e100, -(-"3"), "a" < "b", 2 <= 1
local meta = {__mod = function() return "mod" end, __pow = function() return "pow" end, __concat = function() return 5 end} local t = setmetatable({}, meta) return {t % 1, 2 ^ t, t .. "x"}
local s = 0 for i = 10, 1, -2 do for j = 1, i do if j % 2 == 0 then s = s + j elseif j > 6 then break end end end repeat s = s + 1 until s > 100 return s
local t = {} for i = 1, 3 do t[i] = function() return i end end return {t[1](), t[3]()}
local function f(n, s) if n == 0 then return s end return f(n - 1, s + n) end return f(50000, 0)
local function f(...) return select("#", ...), arg, ... end return {f(1, nil, 3)}
local s = ("x"):rep(1000) local n = 0 for i = 1, 10 do s = s .. i .. "," if s < s .. "a" then n = n + #s end end return n
local t, keys = {x = 1, y = 2, z = 3, 4, 5, [true] = 6}, {} for k in pairs(t) do keys[#keys + 1] = tostring(k) end return keys
local co = coroutine.wrap(function(a) local b = coroutine.yield(a + 1) coroutine.yield(b * 2) end) return {co(1), co(5)}
= coroutine.resume(coroutine.create(function() error("x") end))
= coroutine.running(), tonumber("ff", 16), tonumber("  1e2 "), tonumber("x"), select(-1, 1, 2), next({})
= loadstring("return 1 + ...")(2), loadstring("return +"), (loadstring("\27LuaQ"))
= tostring(setmetatable({}, {__tostring = function() return "custom" end})), tostring(cjson.null), rawget(math, "pi")
local t = {3, 1, 2} table.sort(t) table.insert(t, 1, 0) table.insert(t, 9) table.remove(t, 2) return {table.concat(t, ","), table.remove(t), table.getn(t), table.maxn({[7] = 1})}
local t = {"b", "c", "a"} table.sort(t, function(a, b) return a > b end) return t
return table.concat({1, {}})
= math.floor(-1.5), math.max(1, "5", 3), math.min(2, -1), math.fmod(-7, 3), math.sqrt(2), math.exp(1), math.log(10), math.log10(1000), math.sin(1), math.atan2(1, 2), math.pow(1.1, 50), math.log(0)
math.randomseed(42) return {math.random(1000000), math.random(5, 10), tostring(math.random())}
math.random(0)
= ("abc"):upper(), ("abc"):sub(-2), ("abc"):byte(1, -1)
= string.char(65, 66), ("ab"):rep(3), #("ab"):rep(100001), ("abc"):rep(30000):reverse():sub(1, 5), ("x"):len()
= string.format("%5d|%-5s|%05.1f|%x|%X|%q|%c|%%|%e|%g|%.2s", 42, "ab", 3.14159, 255, -1, 'a"\n', 65, 1e10, 1e-5, "abc")
return ("a"):rep(100):match("(a*a*a*")
return string.format("%y", 1)
return string.format("%d", "x")

-- cjson
= cjson.encode({1, "a/\n\1\127\255", true, cjson.null, {}, {x = 1.5}}), cjson.encode(1e15), cjson.encode(0.1), cjson.encode(nil)
= cjson.encode({[1] = 1, [4] = 4}), cjson.encode({[0] = 1}), cjson.encode({a = 1, b = 2, c = {d = 3}})
return cjson.encode({[100] = 1})
return cjson.encode({[true] = 1})
return cjson.encode(0/0)
return cjson.encode(type)
local t = {} t[1] = t return cjson.encode(t)
= cjson.encode(cjson.decode(' {"a": [1, -2.5e3, 0, null, false], "b": "\\u00e9\\u20ac\\ud83d\\ude00\\n\\/", "c": {}} '))
= cjson.decode("0x1f"), cjson.decode("1E2"), cjson.decode("-0.5"), cjson.decode("Infinity"), cjson.decode("12345678901234567890")
return cjson.decode("")
return cjson.decode("{")
return cjson.decode('{"a" 1}')
return cjson.decode('{"a": 1 2}')
return cjson.decode("[1,]")
return cjson.decode("[1 2]")
return cjson.decode('"abc')
return cjson.decode('"\\x"')
return cjson.decode('"\\ud800"')
return cjson.decode("nul")
return cjson.decode("-")
return cjson.decode("1 x")
return cjson.decode(("["):rep(1001))
local json = cjson.new() json.encode_sparse_array(true) json.encode_number_precision(3) return json.encode({[100] = math.pi})
local json = cjson.new() json.decode_array_with_array_mt(true) return json.encode(json.decode("[[]]"))

-- cmsgpack
return cmsgpack.pack(0, 127, 128, 255, 256, 65536, 2^32, 2^53, -1, -32, -33, -128, -129, -32769, -2^31 - 1, 2^63)
return cmsgpack.pack(0.5, 0.1, 1/0, 1e-40, 2^-140, 5e-324, 1e300, true, false, nil, type)
return cmsgpack.pack("", ("x"):rep(31), ("x"):rep(32), ("x"):rep(256), {}, {1, 2}, {a = 1}, {[2] = 1})
local t = {} t[1] = t return cmsgpack.pack(t)
= cmsgpack.unpack(cmsgpack.pack(1, -200, 2^40, -2^40, 0.1, 0.5, 5e-324, ("x"):rep(40), true, nil))
= cjson.encode(cmsgpack.unpack(cmsgpack.pack({a = {1, 2, {b = "c"}}, d = false})))
= cmsgpack.unpack_one(cmsgpack.pack(1, 2))
= cmsgpack.unpack_limit(cmsgpack.pack(1, 2, 3), 2, 1)
return cmsgpack.unpack("\221\255\255\255\255")
return cmsgpack.unpack("\219\255\255\255\255")
return cmsgpack.unpack("\193")
return cmsgpack.pack()

-- struct
return struct.pack("<bBhHiI3l>i2dfc2sx", -1, 255, -2, 3, -4, 5, -6, 7, 0.1, 0.1, "abc", "de")
return struct.pack("!4bi b d", 1, 2, 3, 4)
= struct.unpack("<bHi8>dfsBc0", struct.pack("<bHi8>dfsBc0", -1, 2, -2^40, 0.1, 0.1, "ab", 3, "cde"))
= struct.size("!8bdh"), struct.unpack(">I2", "xx\1\2", 3)
return struct.unpack("i", "ab")
return struct.pack("i99999999999", 1)
return struct.pack("i33", 1)
return struct.pack("?")
return struct.unpack("b", "a", 0)
return struct.unpack("bc0", "\255a")

-- bit
= bit.tobit(2^32 + 5), bit.tobit(2^31), bit.tobit(1.5), bit.bnot(0), bit.band(-1, 0xf0f0, 0xff), bit.bor(1, 2^31), bit.bxor(0x12345678, -1)
= bit.lshift(1, 31), bit.lshift(1, 33), bit.rshift(-1, 4), bit.arshift(-256, 4), bit.rol(0x80000001, 1), bit.ror(1, 1), bit.ror(5, 0), bit.bswap(0x12345678)
= bit.tohex(-1), bit.tohex(255, 2), bit.tohex(255, -4), bit.tohex(65535, -2147483648)
