-- This script makes every write to a partition's keys, atomically. `PartitionStore` calls it with
-- an action, the caller's claim token, and the offset that the caller believes to be stored.
local meta, outbox, journal, trackers, histories, model_states = unpack(KEYS)
local places, visitors, counts, latest, change_log = unpack(KEYS, 7)
local action, holder, offset = unpack(ARGV, 1, 3)
local now_s = tonumber(redis.call('TIME')[1])

if action == 'time' then return now_s end

-- Return a 0 or 1 for each key after `meta`, to say whether it exists. Every write stores this in
-- the field 'census', so that an evicted key is not mistaken for an empty one. The change log is
-- left out, since it expires.
local function existing_keys()
  local found = ''
  for i = 2, #KEYS - 1 do found = found .. redis.call('EXISTS', KEYS[i]) end
  return found
end
local held = redis.call('HMGET', meta, 'holder', 'offset', 'census', 'beat_s')
held[3] = held[3] and held[3]:sub(1, #KEYS - 2) -- Format 1 counted the change log too.

if action == 'claim' then
  local known, idle_s = ARGV[4] == '1', tonumber(ARGV[5])
  if held[3] then
    if held[3] ~= existing_keys() then return 'lost' end
  elseif known or existing_keys():find('1') then
    return 'lost'
  end
  if idle_s > 0 and held[4] and now_s - held[4] < idle_s then return 'held' end
  redis.call('HSET', meta, 'holder', holder, 'offset', held[2] or 0, 'census', existing_keys())
  return held[2] or '0'
end

-- Any other action is refused if the token, the offset or the set of existing keys has changed.
if held[1] ~= holder or held[2] ~= offset or held[3] ~= existing_keys() then return 0 end

local function commit()
  local next_holder, next_offset, messages, packed_trackers, new_states, crowd_counts,
    change_log_s = unpack(ARGV, 4, 10)
  local bookmark, recount = ARGV[11], ARGV[12]
  -- The other arguments are lists, each given as its length followed by its items.
  local at = 13
  local function next_list()
    local first, last = at + 1, at + tonumber(ARGV[at])
    at = last + 1
    return first, last
  end
  local function in_bulk(command, key, first, last)
    for i = first, last, 2000 do -- Lua's stack holds only about 8,000 values.
      redis.call(command, key, unpack(ARGV, i, math.min(i + 1999, last)))
    end
    return last >= first
  end
  local function each_pair(apply)
    local first, last = next_list()
    for i = first, last, 2 do apply(ARGV[i], ARGV[i + 1]) end
  end
  -- Add `n` to a count. If that leaves it at 0 or less, remove it and return a true value.
  local function add_or_remove(key, count_key, n)
    return tonumber(redis.call('ZINCRBY', key, n, count_key)) <= 0
      and redis.call('ZREM', key, count_key)
  end

  -- A full Redis refuses a script only at its first write, and only if that write can use more
  -- memory. So the first write has to be of that kind.
  redis.call('HSET', meta, 'holder', next_holder, 'offset', next_offset)
  if bookmark ~= '' then redis.call('HSET', meta, 'bookmark', bookmark) end
  if messages == '' then redis.call('DEL', outbox) else redis.call('SET', outbox, messages) end
  if recount == 'begin' then
    -- Skipping a number of the change log makes its readers read the whole share again.
    redis.call('UNLINK', places, visitors, counts, latest, change_log)
    redis.call('HINCRBY', meta, 'tallies', 1)
  elseif recount == 'end' then
    redis.call('HSET', meta, 'recounted', 1)
  end
  each_pair(function(index, entry) redis.call('LSET', journal, index, entry) end)
  if in_bulk('HSET', trackers, next_list()) then redis.call('DEL', journal) end
  if packed_trackers ~= '' then redis.call('RPUSH', journal, packed_trackers) end
  in_bulk('HSET', histories, next_list())
  if new_states ~= '' then redis.call('SET', model_states, new_states) end
  each_pair(function(lane, time_ms) redis.call('ZADD', latest, 'GT', time_ms, lane) end)
  in_bulk('HSET', places, next_list())
  each_pair(function(place, n)
    if add_or_remove(visitors, place, n) and redis.call('HDEL', places, place) == 1 then
      -- The place has no visitor left, so its latest visit times go too, in all four lanes.
      local key = place:sub(2, 9)
      redis.call('ZREM', latest, key .. '\0', key .. '\1', key .. '\2', key .. '\3')
    end
  end)
  each_pair(function(count_key, n) add_or_remove(counts, count_key, n) end)

  local first, last = next_list()
  if in_bulk('HDEL', trackers, first, last) then
    in_bulk('HDEL', histories, first, last)
    redis.call('HINCRBY', meta, 'erasures', 1)
  end
  if crowd_counts ~= '' then
    local oldest_ms = string.format('%d', (now_s - change_log_s) * 1000)
    local number = redis.call('HINCRBY', meta, 'tallies', 1)
    local id = redis.call(
      'XADD', change_log, 'MINID', oldest_ms, '*', 'number', number, 'tally', crowd_counts)
    redis.call('HSET', meta, 'feed_id', id)
    redis.call('EXPIRE', change_log, change_log_s)
  end
end

if action == 'commit' then commit()
elseif action == 'trim' then redis.call('DEL', outbox)
elseif action == 'beat' then redis.call('HSET', meta, 'beat_s', now_s)
elseif action == 'release' then redis.call('HDEL', meta, 'beat_s')
end
redis.call('HSET', meta, 'census', existing_keys())
return 1
