-- Sends workflows' next steps, even to a full Redis, whose queues could else never empty. Gives 1
-- for each that is sent, and 0 for one whose list Redis refuses.
--
-- ARGV  for each: one of Celery's lists, and the message. Among KEYS, a list that the ACL forbids
--       would fail them all.
ignore_memory_limit()
local sent = {}
for i = 1, #ARGV, 2 do
    sent[#sent + 1] = type(redis.pcall('LPUSH', ARGV[i], ARGV[i + 1])) == 'number' and 1 or 0
end
return sent
