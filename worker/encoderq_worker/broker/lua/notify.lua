-- Moves one of Celery's messages into its stream, which wakes a worker that waits on the stream.
--
-- KEYS[1]     encoderq:envelopes:<model>:<lane>
-- KEYS[2...]  the lane's lists
-- include envelopes
redis.call('XLEN', KEYS[1])  -- fails now, with nothing taken, if the key is not a stream
return move_envelopes(KEYS[1], {unpack(KEYS, 2)}, 1)
