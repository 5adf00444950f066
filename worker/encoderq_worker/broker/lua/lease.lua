-- Renews a consumer's leases, or gives them up.
--
-- KEYS     request streams
-- ARGV[3]  'renew' or 'requeue' the held entries, or 'requeue_others' that the consumer has
--          a lease on: those whose claim's answer, or whose commit, was lost
-- ARGV[4]  msgpack: for each stream, the entries that the worker holds
local group, consumer, action = ARGV[1], ARGV[2], ARGV[3]

local function apply(stream, ids)
    local held = {}
    for _, id in ipairs(ids) do held[id] = true end

    -- XCLAIM would also take a lease that has passed to another worker, so only ours are listed.
    local leases = redis.pcall('XPENDING', stream, group, '-', '+', 1000000, consumer)
    if leases.err then return end
    for _, lease in ipairs(leases) do
        local id, deliveries = lease[1], lease[4]
        if held[id] and action == 'renew' then
            redis.call('XCLAIM', stream, group, consumer, 0, id, 'JUSTID')
        elseif action == (held[id] and 'requeue' or 'requeue_others') then
            -- As if it had expired long ago, and without counting against the request.
            redis.call('XCLAIM', stream, group, consumer, 0, id, 'TIME', 1,
                'RETRYCOUNT', math.max(deliveries - 1, 0), 'JUSTID')
        end
        held[id] = nil
    end

    -- What is left was taken over while we were cut off. We are alive, so it has killed no worker.
    for id in pairs(held) do
        local lease = redis.call('XPENDING', stream, group, id, id, 1)[1]
        if lease and lease[4] > 1 then
            redis.call('XCLAIM', stream, group, lease[2], 0, id, 'IDLE', lease[3], 'RETRYCOUNT', 1, 'JUSTID')
        end
    end
end

for key, ids in ipairs(cmsgpack.unpack(ARGV[4])) do apply(KEYS[key], ids) end
