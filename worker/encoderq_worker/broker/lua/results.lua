-- celery-task-meta-<id>  a task's state as Celery stores it, in JSON or msgpack, `status` first

-- Writes and announces a final state, unless one is there. Gives that one's name, if so.
local function write_result(key, body, ttl_ms)
    if not redis.call('SET', key, body, 'NX', 'PX', ttl_ms) then
        -- An app may store states of its own, such as SENT.
        local stored = redis.pcall('GETRANGE', key, 0, 23)
        for _, state in ipairs({'SUCCESS', 'FAILURE', 'REVOKED'}) do
            if not stored.err and string.find(stored, state, 1, true) then return state end
        end
        redis.call('SET', key, body, 'PX', ttl_ms)
    end
    -- An ACL may forbid the channel, and whoever waits also polls.
    redis.pcall('PUBLISH', key, body)
end
