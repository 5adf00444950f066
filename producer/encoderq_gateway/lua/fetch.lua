-- Gives a submitted request's reply; or, if the request still waits, the ms for which its entry's
-- id is kept; or nil if Redis holds neither.
--
-- KEYS[1]  encoderq:requests:...             stream of requests
-- KEYS[2]  encoderq:sent:<id>                the entry's id
-- KEYS[3]  encoderq:replies:<id>
-- ARGV[1]  for how many ms an attempt to send the request may still arrive
local reply = redis.call('LINDEX', KEYS[3], 0)
if reply then
    redis.pcall('PEXPIRE', KEYS[2], ARGV[1], 'LT')
    return reply
end
local entry = redis.call('GET', KEYS[2])
if not (entry and redis.call('XRANGE', KEYS[1], entry, entry)[1]) then return false end
return redis.call('PTTL', KEYS[2])
