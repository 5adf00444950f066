-- Adds to tenants' usage, even in a full Redis.
--
-- KEYS[1]  encoderq:usage  hash: tenant -> its requests, tokens and seconds of waiting, with spaces between
-- ARGV[1]  msgpack: tenant -> what to add to those three
-- ARGV[2]  the name for all tenants beyond the most that are kept
local MOST_TENANTS = 10000

ignore_memory_limit()
for tenant, more in pairs(cmsgpack.unpack(ARGV[1])) do
    local is_kept = redis.call('HEXISTS', KEYS[1], tenant) == 1 or redis.call('HLEN', KEYS[1]) < MOST_TENANTS
    local name = is_kept and tenant or ARGV[2]
    local requests, tokens, wait_s = string.match(redis.call('HGET', KEYS[1], name) or '0 0 0', '(.+) (.+) (.+)')
    redis.call('HSET', KEYS[1], name, string.format('%.0f %.0f %.6f', requests + more[1], tokens + more[2], wait_s + more[3]))
end
