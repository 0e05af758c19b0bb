-- Reading the clock and a batch's fields.

-- Milliseconds on Redis's clock, the only one that every process shares.
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- about: what a service or a replica says about itself, as JSON
local function keep_alive(members, id, about, alive_ms)
  redis.call('HSET', members, id, cjson.encode({deadline = now + alive_ms, about = about}))
end

local function read_hash(name)
  local flat, fields = redis.call('HGETALL', name), {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

-- The first few ids of an index whose moments have come.
local function up_to(index, moment) return redis.call('ZRANGE', index, '-inf', moment, 'BYSCORE', 'LIMIT', 0, 500) end

local function fields_of(batch, ...) return unpack(redis.call('HMGET', batch_key(batch), ...)) end

local function state_of(batch) return redis.call('HGET', batch_key(batch), 'state') end

local function is_published(state)
  return state == 'running' or state == 'completed' or state == 'cancelled' or state == 'expired'
end

local function storage_of(batch)
  local id = redis.call('HGET', batch_key(batch), 'storage')
  return id and redis.call('HGET', STORAGES, id) or ''
end

local function is_sealed(batch, parcel)
  if redis.call('HEXISTS', parcels_key(batch), parcel .. ':done') == 1 then return false end
  if redis.call('HEXISTS', results_key(batch), parcel) == 1 then return true end
  if redis.call('EXISTS', work_key(batch, parcel)) == 1 then return false end
  -- In a batch that has completed, its results have gone missing.
  local state, retry, before = fields_of(batch, 'state', 'retry', 'before')
  return state == 'completed' or (retry and before == 'completed')
end

-- An open parcel's records from one place up to another, or until they have this many bytes.
local function committed_records(batch, parcel, from, to, room)
  local records, bytes = {}, 0
  while from + #records < to and bytes < room do
    records[#records + 1] = redis.call('LINDEX', committed_key(batch, parcel), from + #records)
    bytes = bytes + #records[#records]
  end
  return records, bytes
end

local function rows_left(fields)
  local left = {}
  for field, count in pairs(fields) do
    if field:sub(1, 5) == 'left:' then left[field:sub(6)] = tonumber(count) end
  end
  return left
end

local function count_undone(done) return select(2, done:gsub('0', '')) end

local function count_done(done) return select(2, done:gsub('1', '')) end

local function list_batch(batch, owner)
  redis.call('ZADD', LISTED, 0, batch)
  redis.call('ZADD', owned_key(owner), 0, batch)
end

local function unlist_batch(batch, owner, key)
  redis.call('ZREM', LISTED, batch)
  redis.call('ZREM', owned_key(owner), batch)
  if key then redis.call('HDEL', KEYED, length_prefixed(owner) .. key) end
end

local function rows_done(batch)
  local succeeded, failed = fields_of(batch, 'succeeded', 'failed')
  return (succeeded or 0) + (failed or 0)
end
