-- Placed before every script.

-- Redis's own clock, which is the only one that producers and workers share.
local function now_ms()
    local time = redis.call('TIME')
    return time[1] * 1000 + time[2] / 1000
end

-- A full Redis refuses a script's first write if it could take memory, but no later one. Scripts
-- that help to empty the queues therefore begin with a write that does nothing.
local function ignore_memory_limit()
    redis.call('DEL', 'encoderq:nothing')
end

local function whole(number)
    return string.format('%.0f', math.floor(number))
end
