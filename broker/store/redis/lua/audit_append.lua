-- Appends a worker's entries, keeps the open writes in step with them, and renews its lease.
--
-- KEYS[4]: the number of the last change applied for this worker. A batch that is sent again
--          adds nothing twice, and one that arrives late cannot reopen a call that has ended.
-- KEYS[5...]: the index of each profile in ARGV[5]. Then, for each change that names an idempotency
--          key, a sorted set of the calls under it. '*' stands for any that are not listed as open.
-- ARGV: the worker, its lease, the most entries, a MessagePack list of
--       [number, effect, required, call id, when it is due, entry, profile, [key, action]],
--       a MessagePack list of those profiles, and the time now. Both times are in seconds on the
--       worker's clock, so only their difference is used.
-- Returns the numbers of the changes for which their profile had no room, or whose key is in doubt.

local REMEMBER, REMEMBER_KEY, SWEEP = 86400000, 45 * 86400000, 200
local worker, most, sent_at = ARGV[1], tonumber(ARGV[3]), tonumber(ARGV[6])

-- Reads come first, so that a key of the wrong type fails the script before it has written.
local applied = tonumber(redis.call('GET', KEYS[4])) or 0
local open = redis.call('HLEN', OPEN)
redis.call('XLEN', STREAM)

redis.call('ZADD', WORKERS, text(now + tonumber(ARGV[2])), worker)
redis.call('ZREMRANGEBYSCORE', WORKERS, '-inf', text(now))
redis.call('PEXPIRE', WORKERS, ARGV[2])

local indexes, swept, last_key = {}, {}, 4
for _, profile in ipairs(cmsgpack.unpack(ARGV[5])) do
  last_key = last_key + 1
  indexes[profile] = KEYS[last_key]
end

-- A score is when its call was last seen to be open, so each sweep goes on from the one before.
local function sweep(index)
  swept[index] = true
  for _, call in ipairs(redis.call('ZRANGE', index, 0, SWEEP - 1)) do
    if redis.call('HEXISTS', OPEN, call) == 1 then
      redis.call('ZADD', index, text(now), call)
    else
      unindex(index, call)
    end
  end
end

local function holds_fewer(index, limit)
  return #redis.call('ZRANGE', index, text(limit - 1), text(limit - 1)) == 0
end

local function has_room(effect, required, call, index)
  -- Best effort takes half at most, so that a profile can always be changed to "required".
  local limit = required and most or math.ceil(most / 2)
  if open < limit or (required and effect == 'doubt') then return true end
  if redis.call('HEXISTS', OPEN, call) == 1 or holds_fewer(index, limit) then return true end
  if swept[index] then return false end
  sweep(index)
  return holds_fewer(index, limit)
end

-- The upstream has given its result for a key, which is that of every call under it.
local function resolve_others(calls, index, entry, executed)
  for position, other in ipairs(redis.call('ZRANGE', calls, 0, -1)) do
    if redis.call('HDEL', OPEN, other) == 1 then
      open = open - 1
      unindex(index, other)
      if entry ~= '' then
        local resolved = cjson.decode(entry)
        resolved.id, resolved.call.id = resolved.id .. '.' .. position, other
        resolved.payload = { type = 'resolved', executed = executed, note = 'a resend was answered' }
        redis.call('XADD', STREAM, '*', 'entry', cjson.encode(resolved))
      end
    end
  end
  redis.call('ZREMRANGEBYSCORE', calls, '-inf', '+inf')
end

-- True if it asks, and another call under the key is open or in doubt.
local function change_key(calls, action, call, effect, index, entry)
  if action == 'add' then
    local is_listed = redis.call('HEXISTS', OPEN, call) == 1
    if is_listed or effect ~= 'open' then
      redis.call('ZADD', calls, 1, is_listed and call or '*')
      redis.call('PEXPIRE', calls, text(REMEMBER_KEY))
    end
  elseif action == 'remove' then
    unindex(calls, call)
  elseif action ~= 'ask' then
    resolve_others(calls, index, entry, action == 'executed')
  else
    for _, other in ipairs(redis.call('ZRANGE', calls, 0, -1)) do
      if other == '*' or (other ~= call and redis.call('HEXISTS', OPEN, other) == 1) then
        return true
      end
    end
  end
end

local no_room = {}
for _, change in ipairs(cmsgpack.unpack(ARGV[4])) do
  local number, effect, required, call, due_at, entry, profile, key = unpack(change)
  local index, has_key = indexes[profile], type(key) == 'table'
  if has_key then last_key = last_key + 1 end
  if number > applied then
    applied = number
    local refused = false
    if effect == 'close' then
      open = open - redis.call('HDEL', OPEN, call)
      unindex(index, call)
    elseif effect ~= 'none' then
      if has_room(effect, required, call, index) then
        redis.call('ZADD', index, text(now), call)
        local due_in = math.ceil(math.max(due_at - sent_at, 0) * 1000)
        local due = effect == 'open' and text(now + due_in) or '0'
        open = open + redis.call('HSET', OPEN, call, due .. ' ' .. worker .. ' ' .. entry)
      else
        no_room[#no_room + 1], refused = number, required
      end
    end
    if not refused and entry ~= '' then redis.call('XADD', STREAM, '*', 'entry', entry) end
    if has_key and change_key(KEYS[last_key], key[2], call, effect, index, entry) then
      no_room[#no_room + 1] = number
    end
  elseif effect == 'doubt' and redis.call('HEXISTS', OPEN, call) == 0 then
    no_room[#no_room + 1] = number -- The worker missed the first reply.
  end
end
redis.call('XTRIM', STREAM, 'MAXLEN', ARGV[3])
redis.call('SET', KEYS[4], text(applied), 'PX', REMEMBER)
return no_room
