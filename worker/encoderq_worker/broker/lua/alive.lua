-- Says for a moment that a worker's front ends are alive, even in a full Redis. liveness.py says why.
--
-- KEYS     encoderq:alive:<consumer>
-- ARGV[1]  for how many ms
ignore_memory_limit()
for _, key in ipairs(KEYS) do redis.call('SET', key, '', 'PX', ARGV[1]) end
