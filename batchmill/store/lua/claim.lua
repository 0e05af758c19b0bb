#!lua flags=allow-oom
-- Lease parcels to a replica until it has its share or the next would not fit its capacity: by
-- priority, then to the owner who has had the least work, then to that owner's batches in turn.
--
-- args: names (a model's name and aliases), replica, capacity (in seats), token, lease_ms, and if
--       the model has other replicas: share (this one's part of their capacity), full_load (the
--       seats that keep its engine full) and concurrency (those that it runs at once)
-- returns: {a list of {batch, parcel, done, attempts, losses, suspects, rows, storage}, the seats
--          that the replica now holds, 1 if other parcels wait}

local MAX_PARCELS, MAX_BYTES = 64, 8 * 2 ^ 20
-- An owner's work is this for each seat that it is given, and each commit adds the tokens used.
local TOKENS_PER_SEAT = 64
local ROWS_PER_TURN = 64
-- Near the end, rows that would only wait in a replica stay here for whichever frees up first.
-- A replica this many times slower than the average still ends with the others.
local MAX_SLOWDOWN = 4
local IDLE_MS = 3000

local fair_rows = 0
for _, name in ipairs(args.share and args.names or {}) do
  fair_rows = fair_rows + (redis.call('HGET', BACKLOG, name) or 0) * args.share
end

local function wants_more(rows, seats)
  if not args.share then return seats < args.capacity end
  return rows == 0 or rows < fair_rows / MAX_SLOWDOWN or (rows < fair_rows and seats < args.full_load)
end

local function next_queue()
  local best
  for _, name in ipairs(args.names) do
    local priority = redis.call('ZRANGE', priorities_key(name), -1, -1)[1]
    if priority then
      local rank, turn = tonumber(priority), tonumber(redis.call('HGET', SERVED, name)) or 0
      if not best or rank > best.rank or (rank == best.rank and turn < best.turn) then
        best = {name = name, priority = priority, rank = rank, turn = turn}
      end
    end
  end
  return best
end

-- Returns the rows, seats and bytes leased, or nil if nothing waits or fits.
local function lease_next(room)
  local queue = next_queue()
  if not queue then return nil end
  local name, priority = queue.name, queue.priority
  local owner = redis.call('ZRANGE', owners_key(name, priority), 0, 0)[1]
  local batch = redis.call('ZRANGE', turns_key(name, priority, owner), 0, 0)[1]
  local parcel, size = redis.call('LINDEX', todo_key(batch, name), 0):match('(%d+):(%d+)')
  local work = work_key(batch, parcel)
  local done = redis.call('HGET', work, 'done')
    or redis.call('HGET', parcels_key(batch), parcel .. ':done') or string.rep('0', size)
  local rows = count_undone(done)
  local seats_each = redis.call('HGET', parcels_key(batch), parcel .. ':seats')
  local seats = seats_for(rows, seats_each or 1)
  if seats > room then return nil end

  local turn = redis.call('INCR', TURN)
  redis.call('LPOP', todo_key(batch, name))
  redis.call('ZINCRBY', owners_key(name, priority), seats * TOKENS_PER_SEAT, owner)
  if redis.call('HINCRBY', batch_key(batch), 'in_turn', rows) >= ROWS_PER_TURN then
    redis.call('HDEL', batch_key(batch), 'in_turn')
    redis.call('ZADD', turns_key(name, priority, owner), turn, batch)
  end
  if redis.call('HEXISTS', SERVED, name) == 1 then redis.call('HSET', SERVED, name, turn) end
  if redis.call('EXISTS', todo_key(batch, name)) == 0 then dequeue(batch, name) end

  local lease = batch .. ':' .. parcel
  redis.call('HSET', work, 'name', name, 'done', done, 'token', args.token, 'replica', args.replica)
  redis.call('HINCRBY', work, 'attempts', 1)
  redis.call('SADD', open_key(batch), parcel)
  redis.call('HSETNX', batch_key(batch), 'started', now)
  redis.call('ZADD', LEASES, now + args.lease_ms, lease)
  redis.call('HSET', held_key(args.replica), lease, rows)
  if seats_each then redis.call('HSET', seats_key(args.replica), lease, seats_each) end
  redis.call('RPUSH', claim_key(args.token), lease)
  return rows, seats, redis.call('HSTRLEN', parcels_key(batch), parcel)
end

local bytes, rows, seats = 0, held_by(args.replica)
if redis.call('EXISTS', claim_key(args.token)) == 0 then
  for _ = 1, MAX_PARCELS do
    if bytes >= MAX_BYTES or not wants_more(rows, seats) then break end
    local more_rows, more_seats, more_bytes = lease_next(args.capacity - seats)
    if not more_rows then break end
    rows, seats, bytes = rows + more_rows, seats + more_seats, bytes + more_bytes
  end
  redis.call('PEXPIRE', claim_key(args.token), args.lease_ms)
end

-- With nothing left to claim, ask the other replicas for rows that they have not begun.
local more, idle = next_queue(), (args.concurrency or 0) - seats
for _, name in ipairs(args.share and not more and idle > 0 and args.names or {}) do
  if redis.call('HEXISTS', BACKLOG, name) == 1 and idle >= tonumber(redis.call('GET', idle_key(name)) or 0) then
    redis.call('SET', idle_key(name), idle, 'PX', IDLE_MS)
  end
end

local leases = {}
for _, lease in ipairs(redis.call('LRANGE', claim_key(args.token), 0, -1)) do
  local batch, parcel = lease:match('(.*):(%d+)')
  local work = read_hash(work_key(batch, parcel))
  if work.token == args.token then
    leases[#leases + 1] = {batch, tonumber(parcel), work.done, tonumber(work.attempts),
      tonumber(work.losses or 0), work.suspects or '',
      redis.call('HGET', parcels_key(batch), parcel) or '', storage_of(batch)}
  end
end
return {leases, seats, more and 1 or 0}
