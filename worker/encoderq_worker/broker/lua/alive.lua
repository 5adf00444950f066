-- Says for a moment that a worker is alive, even in a full Redis. leases.py says why.
--
-- KEYS[1]  encoderq:alive:<consumer>
-- ARGV[1]  for how many ms
ignore_memory_limit()
redis.call('SET', KEYS[1], '', 'PX', ARGV[1])
