-- Drops the cancels that are past their time, if no queue is stale. A stale queue may hold requests
-- that they cover, so then it gives the numbers of the stale lanes, from 0, to one caller at a time.
--
-- encoderq:sweep  exists while it is too soon to read the stale queues again
-- KEYS     for each lane of every model: its two streams, then its two lists
-- ARGV     the times, in ms, before which cancels are past their time and requests are stale; and
--          for how many seconds other callers are given no lanes
-- include marks
local before_ms, stale_ms, turn_s = ARGV[1], tonumber(ARGV[2]), ARGV[3]

local function is_old(ms)
    return ms and tonumber(ms) < stale_ms
end

local function is_stale(plain, envelopes, ...)
    local first = redis.pcall('XRANGE', plain, '-', '+', 'COUNT', 1)[1]
    local found = is_old(first and string.match(first[1], '%d+'))
    -- This stream holds only what workers have claimed.
    for _, entry in ipairs(redis.pcall('XRANGE', envelopes, '-', '+')) do
        found = found or is_old(entry[2][4] or string.match(entry[1], '%d+'))
    end
    found = found or is_old(redis.call('ZRANGE', envelopes .. ':sent', 0, 0, 'WITHSCORES')[2])
    for _, list in ipairs({...}) do
        mark(list)
        found = found or is_old(length(list) > 0 and redis.call('ZRANGE', MARKS .. ':' .. list, 0, 0)[1])
    end
    return found
end

ignore_memory_limit()
local stale = {}
for key = 1, #KEYS, 4 do
    if is_stale(unpack(KEYS, key, key + 3)) then stale[#stale + 1] = (key - 1) / 4 end
end
if #stale == 0 then redis.call('XTRIM', CANCELS, 'MINID', before_ms) end
return #stale > 0 and redis.call('SET', 'encoderq:sweep', '', 'NX', 'EX', turn_s) and stale or {}
