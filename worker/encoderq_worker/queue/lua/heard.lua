-- What new cancels mean for Celery's messages that no worker holds.
--
-- KEYS  for each lane: encoderq:envelopes:<model>:<lane>, then its two lists
-- ARGV  1 if a cancel may cover any message (a job, a stamp), else 0; then the cancelled ids
-- include marks
ignore_memory_limit()
for key = 1, #KEYS, 3 do
    mark(KEYS[key + 1])
    mark(KEYS[key + 2])
    -- Delayed ones become due, so that they are revoked now. Those not covered are delayed again.
    local due = KEYS[key] .. ':due'
    if ARGV[1] == '1' then
        redis.call('ZUNIONSTORE', due, 1, due, 'WEIGHTS', 0)
    elseif redis.call('EXISTS', due) == 1 then
        for i = 2, #ARGV do redis.call('ZADD', due, 'XX', 0, ARGV[i]) end
    end
end
