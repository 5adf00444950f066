-- Writes outcomes. Only a call that finds a request's entry writes its outcome, so there is one
-- however many workers ran the request, and this call is safe to repeat.
--
-- Lua has no rollback, so whatever could fail is looked at before the entry is deleted.
--
-- KEYS[1]  encoderq:dead  capped stream of dead letters: `whole` (1 or 0), `why`,
--          `stream`, `entry`, a stored result's `result` and `database`, and `field:<name>` for each
--          of the entry's own
-- ARGV[1]  the group
-- ARGV[2]  msgpack: how long replies and results are kept, our database and the results', and then
--          for each run of outcomes that differ only in their entries and bodies:
--            kind      'reply'   the key is encoderq:replies:<id>, a list that expires
--                      'staged'  the same, but the run's one body names a list that holds the replies:
--                                encoderq:staged:<consumer>:<n>, seen only within this transaction
--                      'result'  the key is celery-task-meta-<id>, in the results' database
--                      'keep'    the same if there is a key, and the entry stays for its workflow
--                      'delay'   the key is the task's id; the body its eta, when it was sent, its labels
--                      'move'    the key is a tenant's stream, to which a Celery task goes; the body is
--                                when the task was sent
--                      'none'
--            digest    if not empty, the digest that an entry's first value must have: after a
--                      restart or a failover, its id may have gone to another request
--            key
--            deadline  in ms, past which the outcome is refused; or 0
--            why       if not empty, the entry is copied to the dead stream
--            streams   how many the entries are from; then each one's key, count and entries' ids
-- ARGV[3...]  each outcome's body
--
-- Gives a verdict for each outcome: a number, or the final state that was stored before.
-- include results
-- include delayed
-- include enqueue
local group, outcomes = ARGV[1], cmsgpack.unpack(ARGV[2])
local reply_ttl_ms, result_ttl_ms, database, result_database = unpack(outcomes, 1, 4)
local FIRST, FIELDS = 5, 6
local END_BYTES = 512
local LOST, WRITTEN, LATE, QUEUE_FULL = 0, 1, 2, 3
local DEAD_ENTRIES, DEAD_TTL_S, DEAD_BYTES = 1000, 7 * 24 * 3600, 65536

ignore_memory_limit()
local now = now_ms()

local types = {}
local function can_be(key, wanted)
    types[key] = types[key] or redis.call('TYPE', key).ok
    return types[key] == wanted or types[key] == 'none'
end

-- An entry that could not even be answered is not worth replaying, so only its start is kept.
local function dead_letter(entry, stream, why, kind, key)
    if not can_be(KEYS[1], 'stream') then return end
    local fields = {'whole', #entry[2] <= 16 and 1 or 0, 'why', why, 'stream', stream, 'entry', entry[1]}
    if kind == 'result' or kind == 'keep' then
        for _, each in ipairs({'result', key, 'database', result_database}) do fields[#fields + 1] = each end
    end
    for i = 1, math.min(#entry[2], 16), 2 do
        local value = entry[2][i + 1]
        if kind == 'none' and #value > DEAD_BYTES then value, fields[2] = string.sub(value, 1, DEAD_BYTES), 0 end
        fields[#fields + 1] = 'field:' .. string.sub(entry[2][i], 1, 64)
        fields[#fields + 1] = value
    end
    redis.call('XADD', KEYS[1], 'MAXLEN', DEAD_ENTRIES, '*', unpack(fields))
    redis.call('EXPIRE', KEYS[1], DEAD_TTL_S)
end

local function digest_of(value)
    return redis.sha1hex(#value .. string.sub(value, 1, END_BYTES) .. string.sub(value, -END_BYTES))
end

local function store(key, body)
    if key == '' then return WRITTEN end
    if database ~= result_database then redis.call('SELECT', result_database) end
    local earlier = write_result(key, body, result_ttl_ms)
    if database ~= result_database then redis.call('SELECT', database) end
    return earlier or WRITTEN
end

local deleted, replied = {}, {}

local function commit(stream, id, body, place, kind, digest, key, deadline, why)
    if not can_be(stream, 'stream') then return LOST end
    if digest ~= '' then
        local found = redis.call('XRANGE', stream, id, id)[1]
        if found and digest_of(found[2][2]) ~= digest then return LOST end
    end
    if deadline > 0 and now > deadline then return LATE end
    if (kind == 'reply' or kind == 'staged') and not can_be(key, 'list') then
        kind, why = 'none', 'its reply key holds something other than a list'
    end
    if kind == 'move' and not (can_be(key, 'stream') and can_be('encoderq:tenants:' .. model_and_tenant(key), 'set')) then
        kind, why = 'none', "its tenant's keys hold something other than a queue"
    end
    local needs_entry = why ~= '' or kind == 'keep' or kind == 'delay' or kind == 'move'
    local entry = needs_entry and redis.call('XRANGE', stream, id, id)[1]
    if entry and kind == 'move' then
        if redis.call('XLEN', key) >= tenant_limit(key) then return QUEUE_FULL end
        enqueue(key, 'envelope', entry[2][2], 'sent', body)
    end
    if entry and why ~= '' then dead_letter(entry, stream, why, kind, key) end
    if entry and kind == 'keep' then return store(key, body) end
    if entry and kind == 'delay' then delay(stream, key, entry[2][2], string.match(body, '(%d+) (%d+) (%x*)')) end

    deleted[stream] = deleted[stream] or {}
    table.insert(deleted[stream], id)
    if redis.call('XDEL', stream, id) == 0 then return LOST end
    if kind == 'result' then return store(key, body) end
    if kind == 'reply' or kind == 'staged' then
        redis.call('RPUSH', key, kind == 'reply' and body or redis.call('LINDEX', body, place))
        replied[key] = true
    end
    return WRITTEN
end

-- The ids of the entries of the stream whose key is at `at`.
local function ids_at(at)
    return unpack(outcomes, at + 2, at + 1 + outcomes[at + 1])
end

-- Plain replies to one list take a few commands for them all, unless one has been answered. Whatever
-- answers or withdraws a request also acknowledges its entry, so those that are pending have not been.
local function reply_together(streams_at, body_at, count, kind, digest, key, deadline, why)
    if kind ~= 'staged' and (kind ~= 'reply' or count == 1) then return false end
    if digest ~= '' or why ~= '' or (deadline > 0 and now > deadline) then return false end
    if not can_be(key, 'list') then return false end
    for _, at in ipairs(streams_at) do
        local stream = outcomes[at]
        if not can_be(stream, 'stream') then return false end
        if redis.call('XACK', stream, group, ids_at(at)) < outcomes[at + 1] then return false end
    end
    for _, at in ipairs(streams_at) do redis.call('XDEL', outcomes[at], ids_at(at)) end
    if kind == 'reply' then
        redis.call('RPUSH', key, unpack(ARGV, body_at, body_at + count - 1))
    -- The key may hold replies already, and an ACL may forbid renaming.
    elseif redis.pcall('RENAMENX', ARGV[body_at], key) ~= 1 then
        redis.call('RPUSH', key, unpack(redis.call('LRANGE', ARGV[body_at], 0, -1)))
    end
    replied[key] = true
    return true
end

local verdicts, at, body_at = {}, FIRST, 3
while outcomes[at] do
    local first, last, streams_at, count = at, at + FIELDS - 2, {}, 0
    at = at + FIELDS
    for i = 1, outcomes[last + 1] do
        streams_at[i], count, at = at, count + outcomes[at + 1], at + 2 + outcomes[at + 1]
    end
    local is_staged, before, place = outcomes[first] == 'staged', #verdicts, 0
    local is_written = reply_together(streams_at, body_at, count, unpack(outcomes, first, last))
    for _, stream_at in ipairs(streams_at) do
        for id_at = stream_at + 2, stream_at + 1 + outcomes[stream_at + 1] do
            verdicts[before + place + 1] = is_written and WRITTEN or commit(outcomes[stream_at], outcomes[id_at],
                ARGV[is_staged and body_at or body_at + place], place, unpack(outcomes, first, last))
            place = place + 1
        end
    end
    body_at = body_at + (is_staged and 1 or count)
end
-- XDEL alone would leave the entries pending.
for stream, ids in pairs(deleted) do redis.call('XACK', stream, group, unpack(ids)) end
for key in pairs(replied) do redis.call('PEXPIRE', key, reply_ttl_ms) end
return verdicts
