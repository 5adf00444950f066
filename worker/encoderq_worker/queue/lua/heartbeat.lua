-- Says that a worker is alive, and forgets those that have stopped saying so.
--
-- KEYS[1]  encoderq:workers  hash: worker's name -> msgpack map, with `expires_ms` and `models`
-- KEYS[2]  encoderq:models   hash: served name -> msgpack description, which outlives the workers
-- ARGV     worker, its map, how long that holds, then a name and a description for each model
local worker, beat, holds_ms = ARGV[1], cmsgpack.unpack(ARGV[2]), tonumber(ARGV[3])

ignore_memory_limit()
local now = now_ms()
local others = redis.call('HGETALL', KEYS[1])
for i = 1, #others, 2 do
    if cmsgpack.unpack(others[i + 1]).expires_ms <= now then redis.call('HDEL', KEYS[1], others[i]) end
end

beat.expires_ms = math.floor(now + holds_ms)
redis.call('HSET', KEYS[1], worker, cmsgpack.pack(beat))
if redis.call('PTTL', KEYS[1]) < holds_ms then redis.call('PEXPIRE', KEYS[1], whole(holds_ms)) end
for i = 4, #ARGV, 2 do redis.call('HSET', KEYS[2], ARGV[i], ARGV[i + 1]) end
