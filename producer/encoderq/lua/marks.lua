-- A Celery message does not say when it was sent, yet a job's cancel covers only what was sent
-- before it. So each of Celery's lists is marked with how long it was when a cancel came.
--
-- encoderq:marks         hash: `seen` and `seen:<list>` are the last cancel for which every list,
--                        or that list, is marked; `taken:<list>` counts messages while it has marks
-- encoderq:marks:<list>  sorted set: a cancel's time in ms, scored by the count that `taken` reaches
--                        with the last message that was sent before it
local MARKS, CANCELS = 'encoderq:marks', 'encoderq:cancels'

local function length(list)
    return tonumber(redis.pcall('LLEN', list)) or 0
end

local function later(a, b)
    local a_ms, a_sequence = string.match(a, '(%d+)-(%d+)')
    local b_ms, b_sequence = string.match(b, '(%d+)-(%d+)')
    if a_ms == b_ms then return tonumber(a_sequence) > tonumber(b_sequence) and a or b end
    return tonumber(a_ms) > tonumber(b_ms) and a or b
end

local function last_cancel()
    local entry = redis.call('XREVRANGE', CANCELS, '+', '-', 'COUNT', 1)[1]
    return entry and entry[1] or '0-0'
end

local function unmark(list)
    if redis.call('DEL', MARKS .. ':' .. list) == 1 then redis.call('HDEL', MARKS, 'taken:' .. list) end
end

-- Whatever is in the list now counts as sent before the first cancel that it is not marked for.
local function mark(list)
    local all, own, taken = unpack(redis.call('HMGET', MARKS, 'seen', 'seen:' .. list, 'taken:' .. list))
    local first = redis.call('XRANGE', CANCELS, '(' .. later(all or '0-0', own or '0-0'), '+', 'COUNT', 1)[1]
    if not first then return end
    redis.call('HSET', MARKS, 'seen:' .. list, last_cancel())

    local marks, waiting = MARKS .. ':' .. list, length(list)
    if waiting == 0 then return unmark(list) end
    local count = (taken or 0) + waiting
    if redis.call('ZCOUNT', marks, count, count) == 0 then
        redis.call('ZADD', marks, count, string.match(first[1], '%d+'))
    end
end

-- Counts one message as taken from a marked list. Gives the time by which it was sent, if known.
local function pass_marks(list)
    local marks = MARKS .. ':' .. list
    local taken = redis.call('HINCRBY', MARKS, 'taken:' .. list, 1)
    local sent_ms = redis.call('ZRANGE', marks, 0, 0)[1]
    redis.call('ZREMRANGEBYSCORE', marks, '-inf', taken)
    if redis.call('EXISTS', marks) == 0 then redis.call('HDEL', MARKS, 'taken:' .. list) end
    return sent_ms
end
