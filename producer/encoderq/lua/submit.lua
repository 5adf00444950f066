-- Enqueues a request once, however often the call is repeated. Gives its entry's id; or, if the
-- queue is full, the limit that it has reached.
--
-- KEYS[1]  encoderq:requests:<model>:<lane>[:<tenant>]  stream of requests, waiting or being worked on
-- KEYS[2]  encoderq:sent:<id>                           the entry's id, while a repeat of this call may come
-- ARGV[4]  the id of an earlier entry of this request that is known to be lost, or empty
-- include enqueue
local request, max_queued, repeats_ms, lost = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]

local entry = redis.call('GET', KEYS[2])
if entry and entry ~= lost then
    -- A WAIT that follows covers only what came before this connection's last write.
    redis.call('PEXPIRE', KEYS[2], repeats_ms)
    return entry
end
local limit = math.min(max_queued, tenant_limit(KEYS[1]))
if redis.call('XLEN', KEYS[1]) >= limit then return limit end
entry = enqueue(KEYS[1], 'request', request)
redis.call('SET', KEYS[2], entry, 'PX', repeats_ms)
return entry
