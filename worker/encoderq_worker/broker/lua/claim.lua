-- Claims one lane's entries for one consumer, within its prefetch budget, and from each tenant in turn.
--
-- KEYS[1]     encoderq:requests:<model>:<lane>   in these streams, and in each tenant's, a pending entry
-- KEYS[2]     encoderq:envelopes:<model>:<lane>  is a lease, and its idle time is the lease's age
-- KEYS[3...]  Celery's lists, which feed the second stream
-- ARGV[3]     msgpack: a `PrefetchBudget`, and by stream, how many entries its first read may take
--
-- Gives the time; the last cancel, which the worker must have heard before it runs any of this;
-- whether a suspected poison message waits; whether more may wait; how many tenants' names were not
-- valid; a list with the key and the tenant's weight of each stream that was looked at; and a list with
-- each entry's stream's place in that, id, deliveries (negative if it is taken over) and fields. Redis is
-- slow to send a table, so both are flat, and an entry with only its stream's usual field has the value.
-- include envelopes
-- include tenants
local group, consumer = ARGV[1], ARGV[2]
local budget, first_steps = unpack((cmsgpack.unpack(ARGV[3])))
local count, bytes, most_per_entry, reserve_count, reserve_bytes, well_supplied, corrections = unpack(budget)
-- 'new', 'expired' (expired leases, then new entries), 'only expired', or 'suspect' (one of those)
local mode, lease_ms, suspect_deliveries = ARGV[4], ARGV[5], tonumber(ARGV[6])
-- Whether every live worker has had time to renew its leases, since Redis was last away.
local is_settled = ARGV[7] == '1'
local NATIVE, CELERY, LISTS = KEYS[1], KEYS[2], {unpack(KEYS, 3)}
-- As in prefetch.py and streams.py.
local BYTES_A_TOKEN, SMALL_BYTES = 4, 1024
-- The most entries that one read takes.
local STEP, STEP_IF_SMALL = 8, 32

local model, lane = string.match(NATIVE, '([^:]+):(%a+)$')
local queues, invalid_names = load_queues(model, lane, corrections)
local looked_at, claimed, filled, suspect_waits = {}, {}, 0, 0

local function has_budget()
    return count > 0 and bytes > 0
end

local function open(queue)
    if queue.key then return end
    queue.key = queue.is_tenants and NATIVE .. ':' .. queue.member or queue.member == PLAIN and NATIVE or CELERY
    queue.field = queue.key == CELERY and 'envelope' or 'request'
    queue.weight, queue.place = weight_of(queue.name), #looked_at / 2
    queue.step, queue.count, queue.bytes = first_steps[queue.key] or 1, 0, 0
    table.insert(looked_at, queue.key)
    table.insert(looked_at, tostring(queue.weight))
end

local function take(queue, entry, deliveries)
    local fields, size = entry[2], 0
    for i = 2, #fields, 2 do size = size + #fields[i] end
    queue.score = queue.score + size / BYTES_A_TOKEN / queue.weight
    if size > most_per_entry then size = most_per_entry end
    count, bytes, queue.count, queue.bytes = count - 1, bytes - size, queue.count + 1, queue.bytes + size
    claimed[filled + 1], claimed[filled + 2], claimed[filled + 3] = queue.place, entry[1], deliveries
    claimed[filled + 4] = #fields == 2 and fields[1] == queue.field and fields[2] or fields
    filled = filled + 4
end

-- A tenant's stream gets its group here. Whatever else is wrong with it must not stop the others.
local function call_on(queue, ...)
    if not queue.is_tenants then return redis.call(...) end
    local answer = redis.pcall(...)
    if answer and answer.err and string.find(answer.err, 'NOGROUP') then
        redis.pcall('XGROUP', 'CREATE', queue.key, group, '0')
        answer = redis.pcall(...)
    end
    return answer and not answer.err and answer
end

local function take_over(queue, ...)
    for _, lease in ipairs(redis.call('XPENDING', queue.key, group, ...)) do
        local id, deliveries = lease[1], lease[4]
        local is_suspect = deliveries >= suspect_deliveries
        if is_suspect then suspect_waits = 1 end
        if is_suspect == (mode == 'suspect') and has_budget() then
            -- Gives nothing, and drops the lease, if the entry has been deleted.
            local entry = redis.call('XCLAIM', queue.key, group, consumer, 0, id)[1]
            if entry then take(queue, entry, -(deliveries + 1)) end
        end
    end
end

-- See liveness.py. Workers of version 0.1 have other names, and only their leases.
local function is_dead(name)
    local sign = 'encoderq:alive:' .. name
    if name == consumer or not string.find(name, ':alive%-%x+$') then return false end
    return redis.call('EXISTS', sign) == 0 and redis.pcall('PUBSUB', 'NUMSUB', sign)[2] == 0
end

local function take_expired(queue)
    open(queue)
    local owners = (call_on(queue, 'XPENDING', queue.key, group) or {})[4]
    -- A lease that was requeued is decades old.
    if owners then take_over(queue, 'IDLE', is_settled and lease_ms or '1000000000000', '-', '+', 8192) end
    for _, owner in ipairs(is_settled and owners or {}) do
        if is_dead(owner[1]) then take_over(queue, '-', '+', 8192, owner[1]) end
    end
end

-- A few entries at a time, because their sizes are known only once they are claimed.
local function take_new(queue)
    if not has_budget() then return false end
    open(queue)
    local mean_bytes = (queue.bytes + 1) / (queue.count + 1)
    local step = math.min(queue.step, count, mean_bytes < SMALL_BYTES and STEP_IF_SMALL or STEP, math.ceil(bytes / mean_bytes))
    if queue.needs_moves and move_envelopes(CELERY, LISTS, step) == 0 then
        queue.is_read_out = true
        return true
    end
    local read = call_on(queue, 'XREADGROUP', 'GROUP', group, consumer, 'COUNT', step, 'STREAMS', queue.key, '>')
    local entries = read and read[1][2] or {}
    for i = 1, #entries do take(queue, entries[i], 1) end
    if #entries > 0 then queue.step = 2 * step end
    if #entries < step then queue[queue.key == CELERY and 'needs_moves' or 'is_read_out'] = true end
    return true
end

local function take_from(chosen)
    for _, queue in ipairs(mode == 'new' and {} or chosen) do take_expired(queue) end
    if mode == 'new' or mode == 'expired' then serve_in_turn(chosen, take_new) end
end

local function queues_where(is_chosen)
    local chosen = {}
    for _, queue in ipairs(queues) do
        if is_chosen(queue) then chosen[#chosen + 1] = queue end
    end
    return chosen
end

local function is_unread(queue)
    return not queue.is_read_out
end

local function is_short_of_work(queue)
    return is_unread(queue) and (queue.count or 0) == 0 and not well_supplied[queue.name]
end

take_from(queues_where(is_unread))
if reserve_count > 0 then
    -- Small steps spread the reserve over all that need it.
    count, bytes, first_steps = reserve_count, reserve_bytes, {}
    take_from(queues_where(is_short_of_work))
end
store_queues(model, lane, queues)

local more_may_wait = queues_where(is_unread)[1] and 1 or 0
return {string.format('%.3f', now_ms()), last_cancel(), suspect_waits, more_may_wait, invalid_names, looked_at, claimed}
