-- Gives the places, counted from 0, of the keys that exist.
--
-- KEYS  encoderq:replies:<id>  one for each request that is waited for
local places = {}
for i, key in ipairs(KEYS) do
    if redis.call('EXISTS', key) == 1 then places[#places + 1] = i - 1 end
end
return places
