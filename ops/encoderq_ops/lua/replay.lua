-- Puts a dead entry back in its queue. Gives 1, or 0 if it is gone, or -1 if it was not kept whole.
--
-- KEYS[1]  encoderq:dead  as commit.lua writes it
-- ARGV[1]  the entry's id there
-- include enqueue
local entry = redis.call('XRANGE', KEYS[1], ARGV[1], ARGV[1])[1]
if not entry then return 0 end
local about, fields = {}, {}
for i = 1, #entry[2], 2 do
    local name, value = entry[2][i], entry[2][i + 1]
    if string.sub(name, 1, 6) == 'field:' then
        fields[#fields + 1] = string.sub(name, 7)
        fields[#fields + 1] = value
    else
        about[name] = value
    end
end
if about.whole ~= '1' then return -1 end

enqueue(about.stream, unpack(fields))
redis.call('XDEL', KEYS[1], ARGV[1])
-- Workers overwrite no final state, so Celery's record of the failure has to go.
if about.result and about.result ~= '' then
    redis.call('SELECT', about.database)
    redis.call('DEL', about.result)
end
return 1
