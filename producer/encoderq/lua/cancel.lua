-- Stores cancels, even in a full Redis, and gives the last one's entry id.
--
-- KEYS[1]  encoderq:cancels  stream that every worker replays and follows
-- ARGV     a field (such as `id` or `job`), then one value for each cancel
ignore_memory_limit()
local entry
for i = 2, #ARGV do
    entry = redis.call('XADD', KEYS[1], '*', ARGV[1], ARGV[i])
end
return entry
