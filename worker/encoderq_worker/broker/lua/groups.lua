-- Gives each stream its consumer group, which starts from the oldest entry.
--
-- KEYS  request streams
ignore_memory_limit()
for _, stream in ipairs(KEYS) do
    local made = redis.pcall('XGROUP', 'CREATE', stream, ARGV[1], '0', 'MKSTREAM')
    if made.err and not string.find(made.err, 'BUSYGROUP') then
        return redis.error_reply(made.err .. ' (' .. stream .. ')')
    end
end
