-- All that is ever written to a partition. See `PartitionStore`.
local meta, outbox, journal, trackers, histories, weights = unpack(KEYS)
local landmarks, visitors, counts, latest, feed = unpack(KEYS, 7)
local action, holder, offset = unpack(ARGV, 1, 3)
local now_s = tonumber(redis.call('TIME')[1])

-- Which keys exist. It is noted at every write, so that an evicted key is not taken for an empty one.
local function census()
  local found = ''
  for i = 2, #KEYS do found = found .. redis.call('EXISTS', KEYS[i]) end
  return found
end
local held = redis.call('HMGET', meta, 'holder', 'offset', 'census', 'beat_s')

if action == 'claim' then
  local known, idle_s = ARGV[4] == '1', tonumber(ARGV[5])
  if held[3] then
    if held[3] ~= census() then return 'lost' end
  elseif known or census():find('1') then
    return 'lost'
  end
  if idle_s > 0 and held[4] and now_s - held[4] < idle_s then return 'held' end
  redis.call('HSET', meta, 'holder', holder, 'offset', held[2] or 0, 'census', census())
  return held[2] or '0'
end

if held[1] ~= holder or held[2] ~= offset or held[3] ~= census() then return 0 end

local function commit()
  local next_holder, next_offset, messages, packed_trackers, learned, tally, feed_s = unpack(ARGV, 4, 10)
  local bookmark = ARGV[11]
  -- The other arguments are lists, each a length and then its items.
  local at = 12
  local function next_list()
    local first, last = at + 1, at + tonumber(ARGV[at])
    at = last + 1
    return first, last
  end
  local function in_bulk(command, key, first, last)
    for i = first, last, 2000 do -- Lua's stack holds about 8,000 values
      redis.call(command, key, unpack(ARGV, i, math.min(i + 1999, last)))
    end
    return last >= first
  end
  local function each_pair(apply)
    local first, last = next_list()
    for i = first, last, 2 do apply(ARGV[i], ARGV[i + 1]) end
  end
  local function spent(key, counted, n)
    return tonumber(redis.call('ZINCRBY', key, n, counted)) <= 0 and redis.call('ZREM', key, counted)
  end

  -- A full Redis refuses a script only at its first write, so that write has to be one that grows.
  redis.call('HSET', meta, 'holder', next_holder, 'offset', next_offset)
  if bookmark ~= '' then redis.call('HSET', meta, 'bookmark', bookmark) end
  if messages == '' then redis.call('DEL', outbox) else redis.call('SET', outbox, messages) end
  if in_bulk('HSET', trackers, next_list()) then redis.call('DEL', journal) end
  if packed_trackers ~= '' then redis.call('RPUSH', journal, packed_trackers) end
  in_bulk('HSET', histories, next_list())
  if learned ~= '' then redis.call('SET', weights, learned) end
  each_pair(function(place, landmark) redis.call('HSETNX', landmarks, place, landmark) end)
  each_pair(function(place, n)
    if spent(visitors, place, n) and redis.call('HDEL', landmarks, place) == 1 then
      local key = place:sub(2, 9)
      redis.call('ZREM', latest, key .. '\0', key .. '\1', key .. '\2', key .. '\3') -- its lanes
    end
  end)
  each_pair(function(counted, n) spent(counts, counted, n) end)
  each_pair(function(lane, time_ms) redis.call('ZADD', latest, 'GT', time_ms, lane) end)

  local first, last = next_list()
  if in_bulk('HDEL', trackers, first, last) then
    in_bulk('HDEL', histories, first, last)
    -- The feed names their places too. The gap makes those who follow it read the share again.
    redis.call('DEL', feed)
    redis.call('HINCRBY', meta, 'tallies', 1)
  elseif tally ~= '' then
    local oldest_ms = string.format('%d', (now_s - feed_s) * 1000)
    local number = redis.call('HINCRBY', meta, 'tallies', 1)
    local id = redis.call('XADD', feed, 'MINID', oldest_ms, '*', 'number', number, 'tally', tally)
    redis.call('HSET', meta, 'feed_id', id)
  end
end

if action == 'commit' then commit()
elseif action == 'trim' then redis.call('DEL', outbox)
elseif action == 'beat' then redis.call('HSET', meta, 'beat_s', now_s)
elseif action == 'release' then redis.call('HDEL', meta, 'beat_s')
end
redis.call('HSET', meta, 'census', census())
return 1
