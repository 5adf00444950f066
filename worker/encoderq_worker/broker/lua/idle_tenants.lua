-- Deletes the streams that tenants have left empty for long. Gives the keys of the other idle ones.
--
-- KEYS[1]  encoderq:idle:<model>:<lane>      see tenants.lua
-- KEYS[2]  encoderq:requests:<model>:<lane>  which begins the key of each tenant's stream
-- ARGV[1]  for how many ms a stream is kept
local before_ms, kept = whole(now_ms() - ARGV[1]), {}
for _, tenant in ipairs(redis.call('ZRANGE', KEYS[1], '-inf', before_ms, 'BYSCORE')) do
    if redis.pcall('XLEN', KEYS[2] .. ':' .. tenant) == 0 then redis.call('DEL', KEYS[2] .. ':' .. tenant) end
end
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', before_ms)
for i, tenant in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do kept[i] = KEYS[2] .. ':' .. tenant end
return kept
