-- Takes back a request whose answer nobody wants, and leaves nothing of it that could pile up, as
-- a stored cancel would. Gives 1 if there was a request or a reply to delete.
--
-- KEYS[1]  encoderq:requests:...             stream of requests
-- KEYS[2]  encoderq:sent:<id>                the entry's id
-- KEYS[3]  encoderq:replies:<id>
-- KEYS[4]  encoderq:cancels                  tells a worker that holds the request to drop it
-- KEYS[5]  encoderq:withdrawn                list: the entries of that stream that this script made
-- ARGV     the group; the request's id; its entry, or empty; and for how many ms an attempt to send
--          it may still arrive, or 0
local group, id, repeats_ms = ARGV[1], ARGV[2], ARGV[4]
local MOST_KEPT, KEPT_S = 10000, 24 * 3600

ignore_memory_limit()
local entry = redis.call('GET', KEYS[2]) or ARGV[3]
if repeats_ms == '0' then redis.call('DEL', KEYS[2]) else redis.call('SET', KEYS[2], '0-1', 'PX', repeats_ms) end
if redis.call('DEL', KEYS[3]) == 1 then return 1 end
-- Only a write ends the client tracking of a key, and wakes those who wait for it.
redis.call('RPUSH', KEYS[3], '')
redis.call('DEL', KEYS[3])

-- After a failover, the entry's id may be another request's. Ours has its own id as its first field.
local found = entry ~= '' and redis.call('XRANGE', KEYS[1], entry, entry)[1]
if not (found and string.find(string.sub(found[2][2], 1, 64), id, 1, true)) then return 0 end
redis.call('XDEL', KEYS[1], entry)
if redis.pcall('XACK', KEYS[1], group, entry) == 1 then
    if redis.call('RPUSH', KEYS[5], redis.call('XADD', KEYS[4], '*', 'withdrawn', id)) > MOST_KEPT then
        redis.call('XDEL', KEYS[4], redis.call('LPOP', KEYS[5]))
    end
    redis.call('EXPIRE', KEYS[5], KEPT_S)
end
return 1
