#!lua flags=allow-oom
-- Changes a claim if it meets the condition. Returns 1, 0 if it does not, or -1 if unreadable.
-- It runs on a full server too: work that has started must be able to renew and complete.
-- The layout of a value is in value.rs.
local key = KEYS[1]
local condition, token, change, new_ttl, tail, new_state = unpack(ARGV)
local HAS_CHECKPOINT, DONE = 1, 4

local ttl = redis.call('PTTL', key)
if ttl == -2 then
    return 0
end
local head = redis.call('GETRANGE', key, 0, 86)
local format, state = head:byte(1, 2)
if ttl < 0 or #head < 78 or format ~= 1 or state > DONE then
    return -1
end
local unchanging, generation = head:sub(3, 58), head:sub(35, 50)
local owner, owner_and_attempt = head:sub(59, 74), head:sub(59, 78)

if state == DONE then
    -- A cluster connection resends a command whose reply it lost.
    if not (change == 'complete' and condition == 'owner' and token == owner
        and redis.call('GETRANGE', key, 78, -1) == tail) then
        return 0
    end
    -- A write that changes nothing, for WAIT to wait on.
    return redis.call('PEXPIREAT', key, string.format('%d', redis.call('PEXPIRETIME', key)))
end

local has_checkpoint = bit.band(state, HAS_CHECKPOINT) ~= 0
if #head < 86 or (#head > 86 and not has_checkpoint) then
    return -1
end
if token ~= (condition == 'generation' and generation or owner) then
    return 0
end
if condition == 'lapsed' and ttl > struct.unpack('>I8', head, 79) then
    return 0
end

if change == 'delete' or new_ttl == '0' then
    return redis.call('DEL', key)
end
if change == 'complete' then
    new_state, tail = DONE, owner_and_attempt .. tail
elseif has_checkpoint and bit.band(new_state, HAS_CHECKPOINT) == 0 then
    new_state, tail = new_state + HAS_CHECKPOINT, tail .. redis.call('GETRANGE', key, 86, -1)
end
redis.call('SET', key, string.char(format, new_state) .. unchanging .. tail, 'PX', new_ttl)
return 1
