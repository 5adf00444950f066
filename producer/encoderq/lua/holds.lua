-- Gives 1 if Redis holds a request or its reply, and else 0. A worker turns the one into the other
-- at a stroke, so 0 means that no reply will ever come.
--
-- KEYS[1]  encoderq:requests:<model>:<lane>  stream of requests
-- KEYS[2]  encoderq:replies:<id>             the request's reply
-- ARGV[1]  the request's entry in the stream
if redis.call('EXISTS', KEYS[2]) == 1 then return 1 end
return #redis.call('XRANGE', KEYS[1], ARGV[1], ARGV[1])
