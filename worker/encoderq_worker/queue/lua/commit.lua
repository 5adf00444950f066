-- Writes outcomes. Only the call that deletes a request's entry writes its outcome, so there is one
-- however many workers ran the request, and this call is safe to repeat.
--
-- Lua has no rollback, so whatever could fail is looked at before the entry is deleted.
--
-- KEYS[1]  encoderq:dead  capped stream of entries that were set aside, with why
-- ARGV     the settings below, then for each outcome:
--            stream, id  the request's entry
--            kind, key   'reply' and encoderq:replies:<id>, a list that expires; or 'none'
--            moment      a deadline in ms, past which the outcome is refused; or ''
--            body        what to write
--            why         if not empty, the entry is copied to the dead stream
--
-- Gives a verdict for each outcome.
local group, reply_ttl_ms = ARGV[1], ARGV[2]
local FIRST, FIELDS = 3, 7
local LOST, WRITTEN, LATE = 0, 1, 2
local DEAD_ENTRIES, DEAD_TTL_S, DEAD_BYTES = 1000, 7 * 24 * 3600, 65536

ignore_memory_limit()
local now = now_ms()

local types = {}
local function can_be(key, wanted)
    types[key] = types[key] or redis.call('TYPE', key).ok
    return types[key] == wanted or types[key] == 'none'
end

-- Only an entry that was answered can be replayed, so others keep no more than their start.
local function set_aside(stream, id, why, is_whole)
    local entry = redis.call('XRANGE', stream, id, id)[1]
    if not entry or not can_be(KEYS[1], 'stream') then return end
    local fields = {'why', why, 'stream', stream, 'entry', id, 'whole', is_whole and 1 or 0}
    for i = 1, math.min(#entry[2], 16), 2 do
        local name, value = string.sub(entry[2][i], 1, 64), entry[2][i + 1]
        fields[#fields + 1] = 'field:' .. name
        fields[#fields + 1] = is_whole and value or string.sub(value, 1, DEAD_BYTES)
    end
    redis.call('XADD', KEYS[1], 'MAXLEN', DEAD_ENTRIES, '*', unpack(fields))
    redis.call('EXPIRE', KEYS[1], DEAD_TTL_S)
end

local deleted, replied = {}, {}

local function commit(stream, id, kind, key, moment, body, why)
    if not can_be(stream, 'stream') then return LOST end
    if moment ~= '' and now > tonumber(moment) then return LATE end
    if kind == 'reply' and not can_be(key, 'list') then
        kind, why = 'none', 'its reply key holds something other than a list'
    end
    if why ~= '' then set_aside(stream, id, why, kind ~= 'none') end

    deleted[stream] = deleted[stream] or {}
    table.insert(deleted[stream], id)
    if redis.call('XDEL', stream, id) == 0 then return LOST end
    if kind == 'reply' then
        redis.call('RPUSH', key, body)
        replied[key] = true
    end
    return WRITTEN
end

local verdicts = {}
for i = FIRST, #ARGV, FIELDS do
    verdicts[#verdicts + 1] = commit(unpack(ARGV, i, i + FIELDS - 1))
end
-- XDEL alone would leave the entries pending.
for stream, ids in pairs(deleted) do redis.call('XACK', stream, group, unpack(ids)) end
for key in pairs(replied) do redis.call('PEXPIRE', key, reply_ttl_ms) end
return verdicts
