-- Claims one lane's entries for one consumer, within its prefetch budget.
--
-- KEYS[1]     encoderq:requests:<model>:<lane>   in both streams, a pending entry is a lease, and
-- KEYS[2]     encoderq:envelopes:<model>:<lane>  its idle time is the lease's age
-- KEYS[3...]  Celery's lists, which feed the second stream
--
-- Gives the time; the last cancel, which the worker must have heard before it runs any of this;
-- whether a suspected poison message waits; whether more may wait; and then a list with each entry's
-- stream's number, id, deliveries (negative if it is taken over) and fields. Redis is slow to send a
-- table, so that list is flat, and an entry with only its stream's usual field has just the value.
-- include envelopes
local group, consumer = ARGV[1], ARGV[2]
local count, bytes, most_per_entry = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
-- 'new', 'expired' (expired leases, then new entries), 'only expired', or 'suspect' (one of those)
local mode, lease_ms, suspect_deliveries = ARGV[6], ARGV[7], tonumber(ARGV[8])
-- Whether every live worker has had time to renew its leases, since Redis was last away.
local is_settled = ARGV[9] == '1'
local NATIVE, CELERY, LISTS = 1, 2, {unpack(KEYS, 3)}

local USUAL_FIELD = {'request', 'envelope'}

local claimed, filled, suspect_waits = {}, 0, 0

local function has_budget()
    return count > 0 and bytes > 0
end

local function take(key, entry, deliveries)
    local fields, size = entry[2], 0
    for i = 2, #fields, 2 do size = size + #fields[i] end
    count, bytes = count - 1, bytes - (size < most_per_entry and size or most_per_entry)
    claimed[filled + 1], claimed[filled + 2], claimed[filled + 3] = key - 1, entry[1], deliveries
    claimed[filled + 4] = #fields == 2 and fields[1] == USUAL_FIELD[key] and fields[2] or fields
    filled = filled + 4
end

local function take_over(key, leases)
    for _, lease in ipairs(leases) do
        local id, deliveries = lease[1], lease[4]
        local is_suspect = deliveries >= suspect_deliveries
        if is_suspect then suspect_waits = 1 end
        if is_suspect == (mode == 'suspect') and has_budget() then
            -- Gives nothing, and drops the lease, if the entry has been deleted.
            local entry = redis.call('XCLAIM', KEYS[key], group, consumer, 0, id)[1]
            if entry then take(key, entry, -(deliveries + 1)) end
        end
    end
end

-- See liveness.py. Workers of version 0.1 have other names, and only their leases.
local function is_dead(name)
    local sign = 'encoderq:alive:' .. name
    if name == consumer or not string.find(name, ':alive%-%x+$') then return false end
    return redis.call('EXISTS', sign) == 0 and redis.pcall('PUBSUB', 'NUMSUB', sign)[2] == 0
end

local function take_expired(key)
    -- A lease that was requeued is decades old.
    local idle_ms = is_settled and lease_ms or '1000000000000'
    take_over(key, redis.call('XPENDING', KEYS[key], group, 'IDLE', idle_ms, '-', '+', 8192))
    for _, owner in ipairs(is_settled and redis.call('XPENDING', KEYS[key], group)[4] or {}) do
        if is_dead(owner[1]) then
            take_over(key, redis.call('XPENDING', KEYS[key], group, '-', '+', 8192, owner[1]))
        end
    end
end

local is_read_out = {}

-- A few entries at a time, because their sizes are known only once they are claimed.
local function take_new(key, step)
    if is_read_out[key] and (key == NATIVE or move_envelopes(KEYS[key], LISTS, step) == 0) then
        return false
    end
    local read = redis.call('XREADGROUP', 'GROUP', group, consumer, 'COUNT', step, 'STREAMS', KEYS[key], '>')
    local entries = read and read[1][2] or {}
    for i = 1, #entries do take(key, entries[i], 1) end
    is_read_out[key] = is_read_out[key] or #entries < step
    return true
end

if mode ~= 'new' then
    take_expired(NATIVE)
    take_expired(CELERY)
end
if mode == 'new' or mode == 'expired' then
    local step, is_open, all_count, all_bytes = 1, {true, true}, count, bytes
    while (is_open[NATIVE] or is_open[CELERY]) and has_budget() do
        for key = NATIVE, CELERY do
            if is_open[key] and has_budget() then is_open[key] = take_new(key, math.min(step, count)) end
        end
        local mean_bytes = (all_bytes - bytes + 1) / (all_count - count + 1)
        step = math.min(2 * step, mean_bytes < 1024 and 32 or 8, math.ceil(bytes / mean_bytes))
    end
end

return {string.format('%.3f', now_ms()), last_cancel(), suspect_waits, has_budget() and 0 or 1, claimed}
