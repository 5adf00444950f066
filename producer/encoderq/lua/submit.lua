-- Enqueues a request once, however often the call is repeated. Gives its entry's id, or nil if the
-- queue is full.
--
-- KEYS[1]  encoderq:requests:<model>:<lane>  stream of requests, both waiting and being worked on
-- KEYS[2]  encoderq:sent:<id>                the entry's id, while a repeat of this call may come
-- ARGV[4]  the id of an earlier entry of this request that is known to be lost, or empty
local request, max_queued, repeats_ms, lost = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]

local entry = redis.call('GET', KEYS[2])
if entry and entry ~= lost then
    -- A WAIT that follows covers only what came before this connection's last write.
    redis.call('PEXPIRE', KEYS[2], repeats_ms)
    return entry
end
if redis.call('XLEN', KEYS[1]) >= max_queued then return false end
entry = redis.call('XADD', KEYS[1], '*', 'request', request)
redis.call('SET', KEYS[2], entry, 'PX', repeats_ms)
return entry
