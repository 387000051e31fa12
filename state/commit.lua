-- One batch's state, offset and outbox, all or nothing. See `PartitionStore.commit`.
local meta, outbox, journal, trackers, histories, weights = unpack(KEYS)
local landmarks, counts, latest, feed = unpack(KEYS, 7)
local epoch, offset, next_offset, messages, packed_trackers, learned, tally, feed_ms = unpack(ARGV, 1, 8)

local held = redis.call('HMGET', meta, 'epoch', 'offset')
if held[1] ~= epoch or held[2] ~= offset then return 0 end

-- The other arguments are tables, each a count and then that many names and values in turn.
local at = 9
local function next_table()
  local first, last = at + 1, at + 2 * tonumber(ARGV[at])
  at = last + 1
  return first, last
end
local function set_all(key)
  local first, last = next_table()
  for i = first, last, 2000 do -- Lua's stack holds about 8,000 values
    redis.call('HSET', key, unpack(ARGV, i, math.min(i + 1999, last)))
  end
  return last >= first
end
local function each(apply)
  local first, last = next_table()
  for i = first, last, 2 do apply(ARGV[i], ARGV[i + 1]) end
end

-- A full Redis refuses a script only at its first write, so that write has to be one that grows.
redis.call('HSET', meta, 'offset', next_offset)
if messages ~= '' then redis.call('SET', outbox, messages) end
if set_all(trackers) then redis.call('DEL', journal) end
if packed_trackers ~= '' then redis.call('RPUSH', journal, packed_trackers) end
set_all(histories)
if learned ~= '' then redis.call('SET', weights, learned) end
each(function(place, landmark) redis.call('HSETNX', landmarks, place, landmark) end)
each(function(counted, n) redis.call('HINCRBY', counts, counted, n) end)
each(function(lane, time_ms) redis.call('ZADD', latest, 'GT', time_ms, lane) end)
if tally ~= '' then
  local oldest_ms = string.format('%d', redis.call('TIME')[1] * 1000 - feed_ms)
  local number = redis.call('HINCRBY', meta, 'tallies', 1)
  local id = redis.call('XADD', feed, 'MINID', oldest_ms, '*', 'number', number, 'tally', tally)
  redis.call('HSET', meta, 'feed_id', id)
end
return 1
