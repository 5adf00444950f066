-- Claims entries for one consumer, as many as it has room for.
--
-- KEYS[1]    encoderq:cancels  only its last id is read: the worker must have heard that much
--                              before it runs what it claims here
-- KEYS[2...] request streams   one for each door; a pending entry is a lease, and its idle time
--                              is the lease's age
--
-- Gives {time, last cancel, whether a suspect waits, {{stream's number, id, fields, deliveries}}}.
local group, consumer = ARGV[1], ARGV[2]
local count, bytes, heaviest = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
-- 'new', 'lapsed' (lapsed leases, then new entries) or 'suspect' (one of those, and nothing else)
local mode, lease_ms, suspect_deliveries = ARGV[6], ARGV[7], tonumber(ARGV[8])

local claimed, suspect_waits = {}, 0

local function has_room()
    return count > 0 and bytes > 0
end

local function take(key, entry, deliveries)
    local size = 0
    for i = 2, #entry[2], 2 do size = size + #entry[2][i] end
    count, bytes = count - 1, bytes - math.min(size, heaviest)
    claimed[#claimed + 1] = {key - 2, entry[1], entry[2], deliveries}
end

local function take_lapsed(key)
    for _, lease in ipairs(redis.call('XPENDING', KEYS[key], group, 'IDLE', lease_ms, '-', '+', 8192)) do
        local id, deliveries = lease[1], lease[4]
        local is_suspect = deliveries >= suspect_deliveries
        if is_suspect then suspect_waits = 1 end
        if is_suspect == (mode == 'suspect') and has_room() then
            -- Gives nothing, and drops the lease, if the entry has been deleted.
            local entry = redis.call('XCLAIM', KEYS[key], group, consumer, 0, id)[1]
            if entry then take(key, entry, deliveries + 1) end
        end
    end
end

-- A few entries at a time, because their sizes are known only once they are claimed.
local function take_new(key, step)
    local read = redis.call('XREADGROUP', 'GROUP', group, consumer,
        'COUNT', math.min(step, count), 'STREAMS', KEYS[key], '>')
    if not read then return false end
    for _, entry in ipairs(read[1][2]) do take(key, entry, 1) end
    return true
end

if mode ~= 'new' then
    for key = 2, #KEYS do take_lapsed(key) end
end
if mode ~= 'suspect' then
    local step, open, drained = 1, #KEYS - 1, {}
    while open > 0 and has_room() do
        for key = 2, #KEYS do
            if not drained[key] and has_room() and not take_new(key, step) then
                drained[key], open = true, open - 1
            end
        end
        step = math.min(2 * step, 8)
    end
end

local last_cancel = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
return {string.format('%.3f', now_ms()), last_cancel and last_cancel[1] or '0-0', suspect_waits, claimed}
