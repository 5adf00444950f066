-- Drops cancels that are past their time, unless a request as old as they are is still queued.
--
-- KEYS     for each lane of every model: its two streams, then its two lists
-- ARGV[1]  the time, in ms, before which cancels are past their time
-- include marks
local before_ms = tonumber(ARGV[1])

local function keep_from(ms)
    if ms then before_ms = math.min(before_ms, tonumber(ms)) end
end

ignore_memory_limit()
for key = 1, #KEYS, 4 do
    local plain = redis.pcall('XRANGE', KEYS[key], '-', '+', 'COUNT', 1)[1]
    keep_from(plain and string.match(plain[1], '%d+'))
    -- This stream holds only what workers have had room for.
    for _, entry in ipairs(redis.pcall('XRANGE', KEYS[key + 1], '-', '+')) do
        keep_from(entry[2][4] or string.match(entry[1], '%d+'))
    end
    keep_from(redis.call('ZRANGE', KEYS[key + 1] .. ':sent', 0, 0, 'WITHSCORES')[2])
    for _, list in ipairs({KEYS[key + 2], KEYS[key + 3]}) do
        mark(list)
        keep_from(length(list) > 0 and redis.call('ZRANGE', MARKS .. ':' .. list, 0, 0)[1])
    end
end
redis.call('XTRIM', CANCELS, 'MINID', whole(before_ms))
