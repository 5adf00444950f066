-- Says that a worker is alive, and forgets those that have stopped saying so. Gives the models that
-- the worker must not serve, each followed by a live worker that has other weights under its name.
--
-- KEYS[1]  encoderq:workers  hash: worker's name -> msgpack map, with `expires_ms` and `models`
-- KEYS[2]  encoderq:models   hash: served name -> msgpack description, which outlives the workers
-- KEYS[3]  encoderq:weights  hash: served name -> the fingerprint that has the right to it
-- ARGV     worker, its map, how long that holds, the action, then a name and a description for
--          each model. The action is 'look' (write nothing), 'join' (all models or none),
--          'replace' (take the names), 'take <name>' (only that one) or 'stay'.
local worker, beat, holds_ms, action = ARGV[1], cmsgpack.unpack(ARGV[2]), tonumber(ARGV[3]), ARGV[4]

ignore_memory_limit()
local now = now_ms()
local rivals, others = {}, redis.call('HGETALL', KEYS[1])
for i = 1, #others, 2 do
    local other = cmsgpack.unpack(others[i + 1])
    if other.expires_ms <= now then
        redis.call('HDEL', KEYS[1], others[i])
    elseif action ~= 'replace' then
        -- Also under our own name, which another worker may have been given too.
        for model, fingerprint in pairs(beat.models) do
            local theirs = other.models[model]
            local is_rival = theirs and theirs ~= fingerprint and action ~= 'take ' .. model
            if is_rival and redis.call('HGET', KEYS[3], model) ~= fingerprint then
                rivals[model] = others[i]
            end
        end
    end
end

local refused = {}
for model, rival in pairs(rivals) do
    beat.models[model] = nil
    table.insert(refused, model)
    table.insert(refused, rival)
end
if action == 'look' or (action == 'join' and #refused > 0) then return refused end

beat.expires_ms = math.floor(now + holds_ms)
redis.call('HSET', KEYS[1], worker, cmsgpack.pack(beat))
if redis.call('PTTL', KEYS[1]) < holds_ms then redis.call('PEXPIRE', KEYS[1], whole(holds_ms)) end
for i = 5, #ARGV, 2 do
    if beat.models[ARGV[i]] then
        redis.call('HSET', KEYS[2], ARGV[i], ARGV[i + 1])
        redis.call('HSET', KEYS[3], ARGV[i], beat.models[ARGV[i]])
    end
end
return refused
