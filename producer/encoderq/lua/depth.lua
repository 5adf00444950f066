-- Gives, for each queue: how many requests wait, are held by workers and are delayed, and for how
-- many ms the oldest waiting one has waited. Celery's messages do not say when they were sent, so
-- theirs is not counted. A delayed task that is due waits like any other.
-- include each_queue
local group = ARGV[1]

local function number(...)
    return tonumber(redis.pcall(...)) or 0
end

local function read_group(stream)
    for _, flat in ipairs(redis.pcall('XINFO', 'GROUPS', stream)) do
        local info = {}
        for i = 1, #flat, 2 do info[flat[i]] = flat[i + 1] end
        if info.name == group then return info.pending, info['last-delivered-id'] end
    end
    return 0, '0-0'
end

return each_queue(function(requests, envelopes, ...)
    local waiting, held, age_ms = 0, 0, 0
    for _, list in ipairs({...}) do waiting = waiting + number('LLEN', list) end
    for _, stream in ipairs({requests, envelopes}) do
        local pending, delivered = read_group(stream)
        waiting, held = waiting + math.max(number('XLEN', stream) - pending, 0), held + pending
        local oldest = redis.pcall('XRANGE', stream, '(' .. delivered, '+', 'COUNT', 1)[1]
        if oldest then age_ms = math.max(age_ms, now_ms() - string.match(oldest[1], '%d+')) end
    end
    if not envelopes then return {waiting, held, 0, age_ms} end
    local due = number('ZCOUNT', envelopes .. ':due', '-inf', whole(now_ms()))
    return {waiting + due, held, number('ZCARD', envelopes .. ':due') - due, age_ms}
end)
