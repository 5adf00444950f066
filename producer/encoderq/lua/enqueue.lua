-- Adds to a stream of requests, which may be a tenant's.
--
-- encoderq:tenants:<model>  set of the tenants that have sent a request since a worker last looked
-- encoderq:tenant-limits    hash: tenant -> the most requests that each of its streams may hold

local function model_and_tenant(stream)
    return string.match(stream, '^encoderq:requests:([^:]+):%a+:(.+)')
end

local function tenant_limit(stream)
    local _, tenant = model_and_tenant(stream)
    return tonumber(redis.pcall('HGET', 'encoderq:tenant-limits', tenant or 'default')) or math.huge
end

local function enqueue(stream, ...)
    local model, tenant = model_and_tenant(stream)
    -- First, since there is no rollback if it fails.
    if tenant then redis.call('SADD', 'encoderq:tenants:' .. model, tenant) end
    return redis.call('XADD', stream, '*', ...)
end
