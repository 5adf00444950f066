-- Enqueues a request once, however often the call is repeated. Gives 0 if the queue is full.
--
-- KEYS[1]  encoderq:requests:<model>:<lane>  stream of requests, both waiting and being worked on
-- KEYS[2]  encoderq:sent:<id>                set while a repeat of this call may still come
local request, max_queued, repeats_ms = ARGV[1], tonumber(ARGV[2]), ARGV[3]

if redis.call('EXISTS', KEYS[2]) == 1 then return 1 end
if redis.call('XLEN', KEYS[1]) >= max_queued then return 0 end
redis.call('XADD', KEYS[1], '*', 'request', request)
redis.call('SET', KEYS[2], '', 'PX', repeats_ms)
return 1
