-- Gives the time in ms, and the fields and values of a hash.
--
-- KEYS[1]  encoderq:workers or encoderq:models
return {math.floor(now_ms()), redis.call('HGETALL', KEYS[1])}
