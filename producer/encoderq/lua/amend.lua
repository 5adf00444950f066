-- Changes or deletes what a command has asked of the workers, unless that has been changed since.
--
-- KEYS[1]  encoderq:desired
-- ARGV     the name, what the command wrote, and what is to stand instead, or empty
if redis.call('HGET', KEYS[1], ARGV[1]) ~= ARGV[2] then return end
if ARGV[3] == '' then redis.call('HDEL', KEYS[1], ARGV[1]) else redis.call('HSET', KEYS[1], ARGV[1], ARGV[3]) end
