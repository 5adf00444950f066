-- Moves Celery's messages into a stream, where they get leases as any request does.
--
-- encoderq.<model>[\6\22<priority>]  Celery's lists; the oldest message is on the right
-- <stream>                           encoderq:envelopes:<model>:<lane>; an entry has `envelope`,
--                                    `sent` (ms) if that is known to be earlier, and `delayed`
-- include marks
-- include delayed

local function move_due(stream, count)
    local due = redis.call('ZRANGE', stream .. ':due', '-inf', now_ms(), 'BYSCORE', 'LIMIT', 0, count)
    for _, id in ipairs(due) do
        local envelope, sent_ms = undelay(stream, id)
        if envelope and sent_ms then
            redis.call('XADD', stream, '*', 'envelope', envelope, 'sent', whole(sent_ms), 'delayed', 1)
        end
    end
    return #due
end

local is_marked = {}

local function move_listed(stream, list, count)
    if is_marked[list] == nil then
        mark(list)
        is_marked[list] = redis.call('EXISTS', MARKS .. ':' .. list) == 1
    end
    local envelopes = redis.pcall('RPOP', list, count) or {}
    for _, envelope in ipairs(envelopes) do
        local sent_ms = is_marked[list] and pass_marks(list)
        if sent_ms then
            redis.call('XADD', stream, '*', 'envelope', envelope, 'sent', sent_ms)
        else
            is_marked[list] = false
            redis.call('XADD', stream, '*', 'envelope', envelope)
        end
    end
    -- Marks would otherwise outlive a list that was purged.
    if is_marked[list] and #envelopes < count then unmark(list) end
    return #envelopes
end

-- Gives how many it moved. The stream must be one: Lua has no rollback.
local function move_envelopes(stream, lists, count)
    if redis.call('EXISTS', stream .. ':due', unpack(lists)) == 0 then return 0 end
    ignore_memory_limit()
    -- Half each, so that many tasks which are due at once do not keep new ones waiting.
    local moved = move_due(stream, math.floor(count / 2))
    for _, list in ipairs(lists) do
        if moved < count then moved = moved + move_listed(stream, list, count - moved) end
    end
    return moved < count and moved + move_due(stream, count - moved) or moved
end
