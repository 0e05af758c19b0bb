#!lua flags=allow-oom
-- Lease parcels to a replica until it has its share or the next would not fit its capacity: by
-- level, then to the owner who has had the least work, then to that owner's batches by priority and
-- in turn. Direct answers come first and need no room, up to each owner's share of the engine.
-- Of a program's batch it takes the calls whose contexts it has, and others only while it has room
-- for more conversations; `replica/contexts.py` decides that.
--
-- args: names (a model's own first, then others), replica, capacity (in seats), concurrency (the seats that
--       its engine runs at once), setup (marks of how the model is set up), token, lease_ms,
--       keeps_contexts (true if it says its room for conversations), and if the model has other replicas:
--       share (this one's part of their capacity) and full_load (the seats that keep its engine full)
-- returns: {a list of {batch, parcel, done, attempts, losses, suspects, rows, storage, direct, owner,
--          its weight, level}, the seats that the replica now holds, 1 if other parcels wait, 1 if direct answers do}

local MAX_PARCELS, MAX_BYTES = 64, 8 * 2 ^ 20
-- An owner's work is this for each seat that it is given, and each commit adds the tokens used.
local TOKENS_PER_SEAT = 64
local ROWS_PER_TURN = 64
-- Near the end, rows that would only wait in a replica stay here for whichever frees up first.
-- A replica this many times slower than the average still ends with the others.
local MAX_SLOWDOWN = 4
local IDLE_MS = 3000
local MAX_OWNERS = 100 -- that are looked at, from those whose turn is longest ago
-- An owner's direct answers leave one seat for each so many that they take, so others find one free.
local SEATS_PER_FREE_SEAT = 15
-- A call goes to another replica once it has waited so long for its own.
local FAR_BEHIND_MS = 2000
local MAX_BEGUN, MAX_PASSED = 256, 64 -- parcels of one batch, and batches of one owner, that are looked at
-- An owner whose conversations wait for room is owed at most so many times the replica's seats.
local MAX_OWED = 16

local shares = shares_key(args.names[1])
local engine = (args.concurrency or 0) > 0 and args.concurrency or args.capacity

local fair_rows = 0
for _, name in ipairs(args.share and args.names or {}) do
  fair_rows = fair_rows + (redis.call('HGET', BACKLOG, name) or 0) * args.share
end

local function wants_more(rows, seats)
  if not args.share then return seats < args.capacity end
  return rows == 0 or rows < fair_rows / MAX_SLOWDOWN or (rows < fair_rows and seats < args.full_load)
end

local function top_of_all(below)
  local top
  for _, name in ipairs(args.names) do
    local level = top_level(name, below)
    if level and level > (top or -DIRECT) then top = level end
  end
  return top
end

-- A newcomer starts level with the least served owner: no wait, and no credit for idle time.
local known_work = {}
local function work_of(owner)
  known_work[owner] = known_work[owner] or tonumber(redis.call('HGET', shares, owner) or 0)
  return owner == '' and known_work[owner] or math.max(known_work[owner], work_of(''))
end

-- An owner's share is the same under any of the model's names. One that is `crowding` goes last.
local function goes_before(one, other, level, crowding)
  if one.owner ~= other.owner then
    if crowding[one.owner] ~= crowding[other.owner] then return crowding[other.owner] end
    return work_of(one.owner) < work_of(other.owner)
  end
  local above = next_priority(turns_key(one.name, level, one.owner)) - next_priority(turns_key(other.name, level, one.owner))
  local function turn_of(name) return tonumber(redis.call('ZSCORE', owners_key(name, level), one.owner)) end
  return above > 0 or (above == 0 and turn_of(one.name) < turn_of(other.name))
end

local room_for = read_hash(room_key(args.replica))

local known_replicas = {}
local function is_alive(replica)
  if known_replicas[replica] == nil then
    local entry = redis.call('HGET', REPLICAS, replica)
    known_replicas[replica] = entry and cjson.decode(entry).deadline > now
  end
  return known_replicas[replica]
end

-- The list and the entry of a program's next parcel for this replica, if it has one, and whether
-- its conversations are new here.
local function next_calls(batch, name, owner, only_own)
  local begun, moving = begun_key(batch, name), nil
  for _, entry in ipairs(redis.call('LRANGE', begun, 0, MAX_BEGUN - 1)) do
    local since, replica = entry:match('^%d+:%d+:(%d+):(.*)')
    if replica == args.replica then return begun, entry, false end
    moving = moving or ((now - since > FAR_BEHIND_MS or not is_alive(replica)) and entry)
  end
  if only_own or tonumber(room_for[owner] or 1) <= 0 then return nil end
  if moving then return begun, moving, true end
  local list = (redis.call('EXISTS', unplaced_key(batch, name)) == 1 and unplaced_key or todo_key)(batch, name)
  return list, redis.call('LINDEX', list, 0), true
end

-- Until the replica has said how much room it has, it gets one parcel.
local function take_room(owner, rows)
  room_for[owner] = (room_for[owner] or 0) - rows
  redis.call('HSET', room_key(args.replica), owner, room_for[owner])
  redis.call('PEXPIRE', room_key(args.replica), IDLE_MS, 'NX')
end

-- Returns the rows, seats and bytes leased; nil if the next parcel does not fit; or false if the
-- batch has none for this replica.
local function lease_of(batch, name, level, owner, room, only_own)
  local state, priority, program = fields_of(batch, 'state', 'priority', 'program')
  local shortage = state == 'running' and shortage_of(owner, level == DIRECT)
  if shortage or level_of(batch) ~= level then -- what its owner is granted has changed
    if shortage then set_aside(batch, shortage) else reorder(batch) end
    return 0, 0, 0
  end
  local list, entry, are_new = todo_key(batch, name), nil, false
  if program then
    list, entry, are_new = next_calls(batch, name, owner, only_own)
  elseif not only_own then
    entry = redis.call('LINDEX', list, 0)
  end
  if not entry then return false end
  local parcel, size = entry:match('(%d+):(%d+)')
  local work = work_key(batch, parcel)
  local done = redis.call('HGET', work, 'done')
    or redis.call('HGET', parcels_key(batch), parcel .. ':done') or string.rep('0', size)
  local rows = count_undone(done)
  local seats_each = redis.call('HGET', parcels_key(batch), parcel .. ':seats')
  local seats = seats_for(rows, seats_each or 1)
  if seats > room then return nil end

  redis.call('LREM', list, 1, entry)
  if are_new and args.keeps_contexts then take_room(owner, rows) end
  redis.call('ZADD', owners_key(name, level), redis.call('INCR', TURN), owner)
  if redis.call('HINCRBY', batch_key(batch), 'in_turn', rows) >= ROWS_PER_TURN then
    redis.call('HDEL', batch_key(batch), 'in_turn')
    take_turn(turns_key(name, level, owner), batch, priority)
  end
  if not has_waiting(batch, name) then dequeue(batch, name) end

  local lease = batch .. ':' .. parcel
  redis.call('HSET', work, 'name', name, 'done', done, 'token', args.token, 'replica', args.replica)
  redis.call('HINCRBY', work, 'attempts', 1)
  redis.call('SADD', open_key(batch), parcel)
  redis.call('HSETNX', batch_key(batch), 'started', now)
  for _, mark in ipairs(args.setup) do redis.call('HSET', batch_key(batch), 'setup:' .. mark .. ':' .. name, 1) end
  redis.call('ZADD', LEASES, now + args.lease_ms, lease)
  redis.call('HSET', held_key(args.replica), lease, rows)
  if seats_each then redis.call('HSET', seats_key(args.replica), lease, seats_each) end
  if level == DIRECT then redis.call('HSET', direct_key(args.replica), lease, owner) end
  redis.call('RPUSH', claim_key(args.token), lease)
  return rows, seats, redis.call('HSTRLEN', parcels_key(batch), parcel)
end

-- The same, for the first of an owner's batches that has a parcel for this replica.
local function lease_from(name, level, owner, room, only_own)
  for place = 0, MAX_PASSED - 1 do
    local batch = redis.call('ZRANGE', turns_key(name, level, owner), place, place)[1]
    if not batch then break end
    local rows, seats, bytes = lease_of(batch, name, level, owner, room, only_own)
    if rows ~= false then return rows, seats, bytes end
  end
  return false
end

local passed = {} -- the turns keys that have nothing for this replica

-- The queue that goes first at a level, and its owners, each true unless it has been passed.
local function best_at(level, crowding)
  local best, waiting = nil, {}
  for _, name in ipairs(args.names) do
    for _, owner in ipairs(redis.call('ZRANGE', owners_key(name, level), 0, MAX_OWNERS - 1)) do
      local queue, is_passed = {name = name, owner = owner}, next(passed) and passed[turns_key(name, level, owner)]
      waiting[owner] = waiting[owner] or not is_passed
      if not is_passed and (not best or goes_before(queue, best, level, crowding)) then best = queue end
    end
  end
  return best, waiting
end

local function lease_next(room, crowding, only_own)
  local level, rows, best, waiting, seats, bytes = top_of_all(), false
  while level and rows == false do
    best, waiting = best_at(level, crowding)
    if not best then
      level = top_of_all(level)
    else
      rows, seats, bytes = lease_from(best.name, level, best.owner, room, only_own)
      passed[turns_key(best.name, level, best.owner)] = rows == false or nil
    end
  end
  if not rows then return nil end
  known_work[best.owner] = work_of(best.owner) + seats * TOKENS_PER_SEAT / weight_of(best.owner)
  local least, floor = math.huge, known_work[best.owner] - MAX_OWED * args.capacity * TOKENS_PER_SEAT
  for owner, can_run in pairs(waiting) do least = math.min(least, math.max(work_of(owner), can_run and 0 or floor)) end
  known_work[''] = least
  redis.call('HSET', shares, '', least, best.owner, known_work[best.owner])
  return rows, seats, bytes
end

local function direct_waits()
  for _, name in ipairs(args.names) do
    if redis.call('EXISTS', owners_key(name, DIRECT)) == 1 then return true end
  end
  return false
end

-- The seats that each owner's direct answers have here, and the weight of all who want the engine.
local function rivals()
  local taken, weights = {}, 0
  local function note(owner, seats)
    if not taken[owner] then weights = weights + weight_of(owner) end
    taken[owner] = (taken[owner] or 0) + seats
  end
  for lease, owner in pairs(read_hash(direct_key(args.replica))) do
    local rows = tonumber(redis.call('HGET', held_key(args.replica), lease) or 0)
    note(owner, seats_for(rows, redis.call('HGET', seats_key(args.replica), lease) or 1))
  end
  for _, name in ipairs(args.names) do
    for _, level in ipairs({DIRECT, top_level(name)}) do
      for _, owner in ipairs(redis.call('ZRANGE', owners_key(name, level), 0, MAX_OWNERS - 1)) do note(owner, 0) end
    end
  end
  return taken, weights
end

-- However many owners there are, direct answers take at most twice the engine's seats. Returns
-- the owners whose direct answers have their whole share of it.
local function lease_direct()
  local taken, weights = rivals()
  local free, leased, bytes, crowding = engine, 0, 0, {}
  for _, seats in pairs(taken) do free = free - seats end
  local function has_share(owner) return taken[owner] >= engine * weight_of(owner) / weights end
  for _, name in ipairs(args.names) do
    for _, owner in ipairs(redis.call('ZRANGE', owners_key(name, DIRECT), 0, MAX_OWNERS - 1)) do
      while taken[owner] and not has_share(owner) and free > -engine and leased < MAX_PARCELS
        and bytes < MAX_BYTES and redis.call('EXISTS', turns_key(name, DIRECT, owner)) == 1 do
        local room = (SEATS_PER_FREE_SEAT * free - taken[owner]) / (SEATS_PER_FREE_SEAT + 1)
        local _, seats, more_bytes = lease_from(name, DIRECT, owner, taken[owner] == 0 and MAX_SEATS or room)
        if not seats then break end
        taken[owner], free, leased, bytes = taken[owner] + seats, free - seats, leased + 1, bytes + more_bytes
      end
    end
  end
  for owner in pairs(taken) do crowding[owner] = has_share(owner) or nil end
  return crowding
end

local is_replay = redis.call('EXISTS', claim_key(args.token)) == 1
local has_direct = direct_waits() or redis.call('EXISTS', direct_key(args.replica)) == 1
local crowding = not is_replay and has_direct and lease_direct() or {}
local bytes, rows, seats = 0, held_by(args.replica)
if not is_replay then
  for _ = 1, MAX_PARCELS do
    -- Beyond its share, it still takes the calls whose contexts it has.
    local only_own = not wants_more(rows, seats)
    if bytes >= MAX_BYTES or (only_own and not (args.share and next(room_for) and seats < args.full_load)) then break end
    local more_rows, more_seats, more_bytes = lease_next(args.capacity - seats, crowding, only_own)
    if not more_rows then break end
    rows, seats, bytes = rows + more_rows, seats + more_seats, bytes + more_bytes
  end
  redis.call('PEXPIRE', claim_key(args.token), args.lease_ms)
end

-- With nothing left to claim, ask the other replicas for rows that they have not begun.
local more, idle = top_of_all(), (args.concurrency or 0) - seats
if not more then redis.call('DEL', shares) end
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
    local owner, level = fields_of(batch, 'owner', 'level')
    leases[#leases + 1] = {batch, tonumber(parcel), work.done, tonumber(work.attempts),
      tonumber(work.losses or 0), work.suspects or '',
      redis.call('HGET', parcels_key(batch), parcel) or '', storage_of(batch),
      redis.call('HEXISTS', direct_key(args.replica), lease), owner, tostring(weight_of(owner)), tonumber(level)}
  end
end
return {leases, seats, more and 1 or 0, direct_waits() and 1 or 0}
