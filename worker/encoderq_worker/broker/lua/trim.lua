-- Drops the cancels that are past their time, if no queue is stale. A stale queue may hold requests
-- that they cover, so then it gives the numbers of the stale queues, from 0, to one caller at a time.
--
-- encoderq:sweep  exists while it is too soon to read the stale queues again
-- ARGV     the times, in ms, before which cancels are past their time and requests are stale; and
--          for how many seconds other callers are given no queues
-- include marks
-- include each_queue
local before_ms, stale_ms, turn_s = ARGV[1], tonumber(ARGV[2]), ARGV[3]

local function is_old(ms)
    return ms and tonumber(ms) < stale_ms
end

local function is_stale(plain, envelopes, ...)
    local first = redis.pcall('XRANGE', plain, '-', '+', 'COUNT', 1)[1]
    local found = is_old(first and (first[2][3] == 'sent' and first[2][4] or string.match(first[1], '%d+')))
    if not envelopes then return found or false end
    -- This stream holds only what workers have claimed.
    for _, entry in ipairs(redis.pcall('XRANGE', envelopes, '-', '+')) do
        found = found or is_old(entry[2][4] or string.match(entry[1], '%d+'))
    end
    found = found or is_old(redis.call('ZRANGE', envelopes .. ':sent', 0, 0, 'WITHSCORES')[2])
    for _, list in ipairs({...}) do
        mark(list)
        found = found or is_old(length(list) > 0 and redis.call('ZRANGE', MARKS .. ':' .. list, 0, 0)[1])
    end
    return found or false
end

ignore_memory_limit()
local stale = {}
for number, found in ipairs(each_queue(is_stale)) do
    if found then stale[#stale + 1] = number - 1 end
end
if #stale == 0 then redis.call('XTRIM', CANCELS, 'MINID', before_ms) end
return #stale > 0 and redis.call('SET', 'encoderq:sweep', '', 'NX', 'EX', turn_s) and stale or {}
