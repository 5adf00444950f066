-- What new cancels mean for Celery's messages that no worker holds. A delayed task that one covers
-- becomes due, so that it is revoked now. delayed.lua explains the keys.
--
-- KEYS     for each lane: encoderq:envelopes:<model>:<lane>, then its two lists
-- ARGV[1]  msgpack: the cancelled ids; and for each cancelled job or stamp its digest, with the time
--          in ms after which messages are not covered, or 0
-- include marks
local function wake(stream, ids, labels)
    local function make_due(id)
        redis.call('ZADD', stream .. ':due', 'XX', 0, id)
    end

    for _, id in ipairs(ids) do make_due(id) end
    for _, each in ipairs(labels) do
        local label, until_ms = each[1], each[2]
        local from, to = '[' .. label, '(' .. label .. '\255'
        for _, member in ipairs(redis.call('ZRANGE', stream .. ':by-label', from, to, 'BYLEX')) do
            local id = string.sub(member, #label + 1)
            local sent_ms = tonumber(redis.call('ZSCORE', stream .. ':sent', id))
            if until_ms == 0 or (sent_ms or 0) <= until_ms then make_due(id) end
        end
    end
    -- Tasks whose labels are not known are looked at once, and known from then on.
    if #labels > 0 and redis.call('HLEN', stream .. ':labels') < redis.call('HLEN', stream .. ':delayed') then
        for _, id in ipairs(redis.call('ZRANGE', stream .. ':due', '(0', '+inf', 'BYSCORE')) do
            if redis.call('HEXISTS', stream .. ':labels', id) == 0 then make_due(id) end
        end
    end
end

ignore_memory_limit()
for key = 1, #KEYS, 3 do
    mark(KEYS[key + 1])
    mark(KEYS[key + 2])
    if redis.call('EXISTS', KEYS[key] .. ':due') == 1 then wake(KEYS[key], unpack(cmsgpack.unpack(ARGV[1]))) end
end
