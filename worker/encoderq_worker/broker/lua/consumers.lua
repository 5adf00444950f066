-- Forgets consumers that hold nothing and have been silent for long. Each start of a worker makes one.
--
-- KEYS  request streams
local group, silent_ms = ARGV[1], tonumber(ARGV[2])
for _, stream in ipairs(KEYS) do
    for _, flat in ipairs(redis.pcall('XINFO', 'CONSUMERS', stream, group)) do
        local consumer = {}
        for i = 1, #flat, 2 do consumer[flat[i]] = flat[i + 1] end
        if consumer.pending == 0 and consumer.idle >= silent_ms then
            redis.call('XGROUP', 'DELCONSUMER', stream, group, consumer.name)
        end
    end
end
