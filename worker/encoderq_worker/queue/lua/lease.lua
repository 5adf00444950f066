-- Renews a consumer's leases, or gives them up.
--
-- KEYS[1]  a request stream
local group, consumer, action = ARGV[1], ARGV[2], ARGV[3]
local held = {}
for i = 4, #ARGV do held[ARGV[i]] = true end

-- XCLAIM would also take a lease that has passed to another worker, so only ours are listed. One
-- that we do not hold (its claim's answer was lost) is left to lapse.
local leases = redis.pcall('XPENDING', KEYS[1], group, '-', '+', 1000000, consumer)
for _, lease in ipairs(leases.err and {} or leases) do
    local id, deliveries = lease[1], lease[4]
    if held[id] and action == 'renew' then
        redis.call('XCLAIM', KEYS[1], group, consumer, 0, id, 'JUSTID')
    elseif held[id] then
        -- As if it had lapsed long ago, and without counting against the request.
        redis.call('XCLAIM', KEYS[1], group, consumer, 0, id, 'TIME', 1,
            'RETRYCOUNT', math.max(deliveries - 1, 0), 'JUSTID')
    end
end
