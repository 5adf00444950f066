-- KEYS  for each queue: a tenant's encoderq:requests:<model>:<lane>:<tenant>; or the default
--       tenant's encoderq:requests:<model>:<lane>, its encoderq:envelopes:..., and Celery's two lists

-- Gives a list of what `read` gives for each queue's keys.
local function each_queue(read)
    local answers, key = {}, 1
    while KEYS[key] do
        local last = string.find(KEYS[key], '^encoderq:requests:.*:.*:') and key or key + 3
        answers[#answers + 1], key = read(unpack(KEYS, key, last)), last + 1
    end
    return answers
end
