#!lua flags=allow-oom
-- Returns a value and its time to live as of one instant, or nil.
-- It is not marked no-writes, so that a replica refuses it and cannot answer with stale data.
local key, purpose = KEYS[1], ARGV[1]

local ttl = redis.call('PTTL', key)
if ttl == -2 then
    return false
end
if purpose == 'list' then
    local header = redis.call('GETRANGE', key, 0, 77)
    if header:sub(1, 2) == '\1\4' then
        return {header, ttl}
    end
elseif purpose == 'confirm' and ttl >= 0 then
    -- WAIT covers this connection's writes only, and the record may have come by another.
    redis.call('PEXPIREAT', key, string.format('%d', redis.call('PEXPIRETIME', key)))
end
return {redis.call('GET', key), ttl}
