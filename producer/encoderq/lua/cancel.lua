-- Stores cancels, even in a full Redis, and gives the last one's entry id.
--
-- KEYS[1]  encoderq:cancels  stream that every worker replays and follows
-- ARGV     a field (such as `id` or `job`), then one value for each cancel
-- include marks
local MOST_KEYS_SEARCHED = 100000

-- Workers would mark their own lists, but none may be up. Only a search finds the lists of a model
-- that was never served, and Redis does nothing else meanwhile.
local function mark_every_list()
    for _, model in ipairs(redis.call('HKEYS', 'encoderq:models')) do
        for _, step in ipairs({'', '\6\0223', '\6\0226', '\6\0229'}) do mark('encoderq.' .. model .. step) end
    end
    local found = redis.pcall('SCAN', 0, 'MATCH', 'encoderq.*', 'COUNT', MOST_KEYS_SEARCHED)
    for _, list in ipairs(found[2] or {}) do mark(list) end
    if found[1] == '0' then redis.call('HSET', MARKS, 'seen', last_cancel()) end
end

ignore_memory_limit()
local entry
for i = 2, #ARGV do
    entry = redis.call('XADD', KEYS[1], '*', ARGV[1], ARGV[i])
end
if ARGV[1] == 'job' then mark_every_list() end
return entry
