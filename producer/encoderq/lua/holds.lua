-- Gives whether Redis holds a request or its reply, and whether Redis is full, each as 1 or 0. A
-- worker turns the request into the reply at a stroke, so if neither is held no reply will come.
--
-- KEYS[1]  encoderq:requests:...             stream of requests
-- KEYS[2]  encoderq:replies:<id>             the request's reply
-- ARGV[1]  the request's entry in the stream
if redis.call('EXISTS', KEYS[2]) == 1 then return {1, 0} end
-- This writes nothing, but a full Redis refuses it.
local tried = redis.pcall('SET', 'encoderq:nothing', '', 'XX')
local is_full = tried and tried.err and string.find(tried.err, 'OOM', 1, true)
return {#redis.call('XRANGE', KEYS[1], ARGV[1], ARGV[1]), is_full and 1 or 0}
