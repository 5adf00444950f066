-- Celery's tasks that wait for their eta. <stream> is encoderq:envelopes:<model>:<lane>.
--
-- <stream>:delayed             hash: task id -> its message
-- <stream>:due, <stream>:sent  sorted sets of those ids, by eta and by when they were sent
-- <stream>:labels              hash: task id -> the digests of its job and its stamps, joined
-- <stream>:by-label            sorted set of each such digest followed by the task's id
--
-- Workers of version 0.1 neither fill nor empty the last two.

local function each_label(labels)
    return string.gmatch(labels or '', string.rep('%x', 16))
end

local function delay(stream, id, envelope, eta_ms, sent_ms, labels)
    redis.call('HSET', stream .. ':delayed', id, envelope)
    redis.call('ZADD', stream .. ':due', eta_ms, id)
    redis.call('ZADD', stream .. ':sent', sent_ms, id)
    redis.call('HSET', stream .. ':labels', id, labels)
    for label in each_label(labels) do redis.call('ZADD', stream .. ':by-label', 0, label .. id) end
end

-- Gives its message, and when that was sent.
local function undelay(stream, id)
    local envelope = redis.call('HGET', stream .. ':delayed', id)
    local sent_ms = redis.call('ZSCORE', stream .. ':sent', id)
    for label in each_label(redis.call('HGET', stream .. ':labels', id)) do
        redis.call('ZREM', stream .. ':by-label', label .. id)
    end
    redis.call('HDEL', stream .. ':labels', id)
    redis.call('HDEL', stream .. ':delayed', id)
    redis.call('ZREM', stream .. ':due', id)
    redis.call('ZREM', stream .. ':sent', id)
    if redis.call('EXISTS', stream .. ':due') == 0 then
        redis.call('UNLINK', stream .. ':labels', stream .. ':by-label')
    end
    return envelope, sent_ms
end
