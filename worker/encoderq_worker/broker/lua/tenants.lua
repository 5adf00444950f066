-- The order in which a lane's tenants are served: start-time fair queuing, shared by all workers.
-- A tenant's score is the work that has been claimed for it, in tokens, divided by its weight.
--
-- encoderq:tenants:<model>        set of the tenants that have sent a request since we last looked
-- encoderq:active:<model>:<lane>  sorted set of the tenants that have requests, or are ahead of their
--                                 share, by score. Beside others, it has '' for the default tenant's
--                                 stream, and ':celery' for Celery's lists, which have its weight
-- encoderq:idle:<model>:<lane>    sorted set of those that have left it, by when, in ms
-- encoderq:tenant-weights         hash: tenant -> its weight, if that is not 1
local PLAIN, FROM_CELERY = '', ':celery'

local function lane_key(kind, model, lane)
    return 'encoderq:' .. kind .. ':' .. model .. ':' .. lane
end

local function weight_of(name)
    local tenant = name == FROM_CELERY and 'default' or name
    local weight = tonumber(redis.pcall('HGET', 'encoderq:tenant-weights', tenant))
    return weight and weight > 0 and weight < math.huge and weight or 1
end

local function stream_length(stream)
    return tonumber(redis.pcall('XLEN', stream)) or 0
end

-- A tenant that had no requests goes first, but has saved nothing up.
local function activate(active, member)
    if redis.call('ZSCORE', active, member) then return end
    redis.call('ZADD', active, (redis.call('ZRANGE', active, 0, 0, 'WITHSCORES')[2] or 1) - 1, member)
end

-- Gives how many names were not valid.
local function activate_announced(model)
    local announced, invalid = 'encoderq:tenants:' .. model, 0
    for _, tenant in ipairs(redis.pcall('SMEMBERS', announced)) do
        local is_valid = #tenant <= 128 and string.find(tenant, '^[A-Za-z0-9._-]+$')
        if not is_valid then invalid = invalid + 1 end
        for _, lane in ipairs(is_valid and {'live', 'bulk'} or {}) do
            if stream_length(lane_key('requests', model, lane) .. ':' .. tenant) > 0 then
                activate(lane_key('active', model, lane), tenant)
            end
        end
    end
    redis.call('DEL', announced)
    return invalid
end

local function new_queue(member, score, stored)
    local is_tenants = member ~= PLAIN and member ~= FROM_CELERY
    return {member = member, name = member == PLAIN and 'default' or member, is_tenants = is_tenants, score = score, stored = stored}
end

-- Gives the lane's queues, the lowest score first, and how many announced names were not valid.
-- `corrections` has, by tenant, the tokens by which claims have underestimated its work.
local function load_queues(model, lane, corrections)
    local active, queues, invalid = lane_key('active', model, lane), {}, 0
    if redis.call('EXISTS', 'encoderq:tenants:' .. model, active) > 0 then
        ignore_memory_limit()
        invalid = activate_announced(model)
    end
    if redis.call('EXISTS', active) == 0 then return {new_queue(PLAIN, 0), new_queue(FROM_CELERY, 0)}, invalid end
    for tenant, tokens in pairs(corrections) do
        redis.call('ZADD', active, 'XX', 'INCR', tokens / weight_of(tenant), tenant == 'default' and PLAIN or tenant)
    end
    local flat = redis.call('ZRANGE', active, 0, -1, 'WITHSCORES')
    for _, member in ipairs({PLAIN, FROM_CELERY}) do
        if not redis.call('ZSCORE', active, member) then queues[#queues + 1] = new_queue(member, flat[2] - 1) end
    end
    for i = 1, #flat, 2 do queues[#queues + 1] = new_queue(flat[i], tonumber(flat[i + 1]), tonumber(flat[i + 1])) end
    return queues, invalid
end

-- Stores the scores. A queue that `is_read_out` keeps no credit, and leaves once its stream is empty.
local function store_queues(model, lane, queues)
    local active, floor, highest = lane_key('active', model, lane), math.huge, -math.huge
    if #queues == 2 then return redis.call('EXISTS', active) == 1 and redis.call('DEL', active) end
    for _, queue in ipairs(queues) do
        highest = math.max(highest, queue.score)
        if not queue.is_read_out then floor = math.min(floor, queue.score) end
    end
    floor = math.min(floor, highest)
    for _, queue in ipairs(queues) do
        local has_credit = queue.is_read_out and queue.score <= floor
        if has_credit and stream_length(queue.key) == 0 then
            if queue.stored then redis.call('ZREM', active, queue.member) end
            if queue.is_tenants then
                redis.call('ZADD', lane_key('idle', model, lane), whole(now_ms()), queue.member)
            end
        elseif has_credit or queue.score ~= queue.stored then
            redis.call('ZADD', active, has_credit and floor - 1 or queue.score, queue.member)
        end
    end
end

-- Calls `serve` with the queue of the lowest score until it gives false. `heap` must be in order.
local function serve_in_turn(heap, serve)
    while heap[1] and serve(heap[1]) do
        if heap[1].is_read_out then
            heap[1] = heap[#heap]
            heap[#heap] = nil
        end
        local at, child = 1, 2
        while heap[child] do
            if heap[child + 1] and heap[child + 1].score < heap[child].score then child = child + 1 end
            if heap[at].score <= heap[child].score then break end
            heap[at], heap[child], at, child = heap[child], heap[at], child, 2 * child
        end
    end
end
