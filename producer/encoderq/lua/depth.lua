-- Gives, for each lane: how many requests wait, are held by workers and are delayed, and for how
-- many ms the oldest waiting one has waited. Celery's messages do not say when they were sent, so
-- theirs is not counted.
--
-- KEYS  for each lane: encoderq:requests:..., encoderq:envelopes:..., then Celery's two lists
local group, depths = ARGV[1], {}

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

for key = 1, #KEYS, 4 do
    local waiting, held, age_ms = number('LLEN', KEYS[key + 2]) + number('LLEN', KEYS[key + 3]), 0, 0
    for _, stream in ipairs({KEYS[key], KEYS[key + 1]}) do
        local pending, delivered = read_group(stream)
        waiting, held = waiting + math.max(number('XLEN', stream) - pending, 0), held + pending
        local oldest = redis.pcall('XRANGE', stream, '(' .. delivered, '+', 'COUNT', 1)[1]
        if oldest then age_ms = math.max(age_ms, now_ms() - string.match(oldest[1], '%d+')) end
    end
    depths[#depths + 1] = {waiting, held, number('ZCARD', KEYS[key + 1] .. ':due'), age_ms}
end
return depths
