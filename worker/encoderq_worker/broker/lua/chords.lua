-- Counts results towards their chords. Before this stands `part_return(KEYS, ARGV)`, whose body is
-- Celery's own script for one result.
--
-- ARGV  for each result: that script's six keys, and then its eight arguments
--
-- Gives for each result 0 if there is no more to do; or all the results of a chord that it has
-- completed and claimed; or 1 if Celery must go on from here by itself.
local KEY_COUNT, WORDS = 6, 14

local function count(keys, arguments)
    local results, saved_group, claim = keys[1], keys[5], keys[6]
    local counted, added, size, is_claimed = unpack(part_return(keys, arguments), 1, 4)
    if is_claimed == 1 and redis.call('EXISTS', saved_group) == 0 then
        return redis.call('ZRANGE', results, 0, -1)
    end
    if is_claimed == 1 then redis.call('DEL', claim) end
    return size and counted == size + (added or 0) and 1 or 0
end

ignore_memory_limit()
local verdicts = {}
for i = 1, #ARGV, WORDS do
    local keys, arguments = {unpack(ARGV, i, i + KEY_COUNT - 1)}, {unpack(ARGV, i + KEY_COUNT, i + WORDS - 1)}
    local has_worked, verdict = pcall(count, keys, arguments)
    verdicts[#verdicts + 1] = has_worked and verdict or 1
end
return verdicts
