-- Checking and ending the lease on a parcel.

local function holds_lease(lease)
  return redis.call('HGET', work_key(lease.batch, lease.parcel), 'token') == lease.token
end

-- The most that a lease takes. A replica runs only a part of a wider parcel, such as a retry can
-- make, and hands the rest back.
local MAX_SEATS = 64

local function seats_for(rows, each)
  return math.min(math.max(math.floor(rows * each + 0.5), math.min(rows, 1)), MAX_SEATS)
end

-- The rows and the seats that a replica holds.
local function held_by(replica)
  local rows, seats, each = 0, 0, read_hash(seats_key(replica))
  if not next(each) then
    for _, count in ipairs(redis.call('HVALS', held_key(replica))) do rows = rows + count end
    return rows, rows
  end
  for lease, count in pairs(read_hash(held_key(replica))) do
    rows, seats = rows + count, seats + (each[lease] and seats_for(tonumber(count), each[lease]) or count)
  end
  return rows, seats
end

-- The holder of a lease that ran out has spoken, so no row has killed it.
local function forgive_loss(lease)
  local work = work_key(lease.batch, lease.parcel)
  if redis.call('HDEL', work, 'lost:' .. lease.token) == 1 then redis.call('HINCRBY', work, 'losses', -1) end
end

local function drop_lease(batch, parcel)
  local replica = redis.call('HGET', work_key(batch, parcel), 'replica')
  if replica then
    redis.call('HDEL', held_key(replica), batch .. ':' .. parcel)
    redis.call('HDEL', seats_key(replica), batch .. ':' .. parcel)
    redis.call('HDEL', direct_key(replica), batch .. ':' .. parcel)
  end
  redis.call('HDEL', work_key(batch, parcel), 'token', 'replica', 'running')
  redis.call('ZREM', LEASES, batch .. ':' .. parcel)
end

local function close_parcel(batch, parcel)
  local bytes = redis.call('HGET', work_key(batch, parcel), 'bytes')
  if bytes then add_holding('memory', fields_of(batch, 'uploader'), batch, -bytes) end
  drop_lease(batch, parcel)
  redis.call('SREM', open_key(batch), parcel)
  redis.call('UNLINK', work_key(batch, parcel), committed_key(batch, parcel), gained_key(batch, parcel))
end

-- After retries, a parcel's rows can be for several models. It goes to one after another.
local function turn_to_next_model(batch, parcel, done)
  local names = cjson.decode(redis.call('HGET', parcels_key(batch), parcel .. ':names'))
  table.remove(names, 1)
  done = done:gsub('[^01]', function(place) return place == '2' and '0' or string.char(place:byte() - 1) end)
  redis.call('HSET', parcels_key(batch), parcel .. ':names', cjson.encode(names))
  redis.call('HSET', work_key(batch, parcel), 'name', names[1], 'done', done)
  return names[1]
end

-- End a lease and put its parcel at the front of its batch. A parcel whose rows are all done
-- goes back too, because its next holder seals it.
local function requeue(batch, parcel)
  drop_lease(batch, parcel)
  local state, paused = fields_of(batch, 'state', 'paused')
  if not is_published(state) then return end
  local name, done = unpack(redis.call('HMGET', work_key(batch, parcel), 'name', 'done'))
  if count_undone(done) == 0 and count_done(done) < #done then name = turn_to_next_model(batch, parcel, done) end
  redis.call('LPUSH', todo_key(batch, name), parcel .. ':' .. #done)
  if (state == 'running' or state == 'completed') and not paused then enqueue(batch, name) end
end

-- Count a death of an engine or a replica against a batch, which pauses if it has caused too many.
-- The budget has restarts (how many are allowed) and rows_per_restart (successes for one more).
local function charge_restart(batch, budget)
  if state_of(batch) ~= 'running' then return end
  local restarts = redis.call('HINCRBY', batch_key(batch), 'restarts', 1)
  local succeeded = redis.call('HGET', batch_key(batch), 'succeeded') or 0
  if restarts > budget.restarts + succeeded / budget.rows_per_restart then
    withdraw(batch)
    redis.call('HSETNX', batch_key(batch), 'paused', 'restarts')
  end
end
