-- Applies a ledger's writes under the rule in `store/ledger/protocol.py`.
--
-- KEYS[1]: the set of groups that have open records.
-- Then, for each group in ARGV[2]: a sorted set of its open records, scored by when each is due.
-- Then each write's keys. Each holds "<owner> <number> <when it was written> <value>".
-- ARGV: the writes and their groups, both as MessagePack, and the most open records in a group.
-- Returns the time, and for each write that was refused {its position, a key, what that holds},
-- or {its position} if its group is full.

local groups, most = cmsgpack.unpack(ARGV[2]), tonumber(ARGV[3])
local indexes, counts = {}, {}
for position, group in ipairs(groups) do
  indexes[group] = KEYS[1 + position]
  counts[group] = redis.call('ZCARD', KEYS[1 + position])
end

local function may_replace(held, owner, number, replaces)
  local its_owner, its_number = string.match(held, '^(%S+) (%d+) ')
  if not its_owner then return false end
  for _, stamp in ipairs(replaces) do
    if stamp == its_owner .. ' ' .. its_number then return true end
  end
  return its_owner == owner and tonumber(its_number) < number
end

local refused, changed, at, written_at = {}, {}, 1 + #groups, text(now)
for position, write in ipairs(cmsgpack.unpack(ARGV[1])) do
  local keys, owner, number, replaces, value, group, is_open, milliseconds = unpack(write)
  local index, refusal = indexes[group], nil
  for i = 1, #keys do
    local held = redis.call('GET', KEYS[at + i])
    if held and not may_replace(held, owner, number, replaces) then
      refusal = { position, keys[i], held }
      break
    end
  end
  if not refusal and is_open and counts[group] >= most then
    refusal = not redis.call('ZSCORE', index, keys[1]) and { position }
  end
  if refusal then
    refused[#refused + 1] = refusal
  else
    local stored = owner .. ' ' .. number .. ' ' .. written_at .. ' ' .. value
    -- SET comes first: a Redis that is out of memory refuses only a script's first write.
    for i = 1, #keys do
      if is_open then
        redis.call('SET', KEYS[at + i], stored)
      else
        redis.call('SET', KEYS[at + i], stored, 'PX', text(milliseconds))
      end
    end
    counts[group] = counts[group] + (is_open
      and redis.call('ZADD', index, text(now + milliseconds), keys[1])
      or -redis.call('ZREM', index, keys[1]))
    changed[group] = true
  end
  at = at + #keys
end
for _, group in ipairs(groups) do
  if changed[group] then redis.call(counts[group] > 0 and 'SADD' or 'SREM', KEYS[1], group) end
end
return { now, refused }
