-- Putting batches into the queues and the backlog, and taking them out.

local function add_backlog(name, rows)
  if rows ~= 0 and redis.call('HINCRBY', BACKLOG, name, rows) <= 0 then
    redis.call('HDEL', BACKLOG, name)
  end
end

-- The calls that a program is still to make count in the backlog, so that the autoscaler sees them.
local function add_unbegun(fields, sign)
  for name, calls in pairs(cjson.decode(fields.unbegun or '{}')) do add_backlog(name, sign * calls) end
end

local function waiting_lists(batch, name) return todo_key(batch, name), unplaced_key(batch, name), begun_key(batch, name) end

local function has_waiting(batch, name) return redis.call('EXISTS', waiting_lists(batch, name)) > 0 end

-- A batch is set aside once its program has been silent for this long.
local SILENT_MS = 15000

-- Tell routers to claim for one replica, for all, or with "direct:NAME" for a direct answer; or to
-- "collect" for caches. They also poll, so an ACL that forbids channels must not stop a script
-- between two of its writes.
local function wake_routers(replica) redis.pcall('PUBLISH', 'batchmill:wake', replica or '') end

local function publish_end(batch) redis.pcall('PUBLISH', 'batchmill:ended', batch) end

-- A batch passes other owners' batches only as far as the config or an admin has granted.
local function level_of(batch)
  local owner, priority, granted = fields_of(batch, 'owner', 'priority', 'granted')
  local most = tonumber(priority) ~= DIRECT and limits_of(owner).max_priority or DIRECT
  return math.min(tonumber(priority), math.max(most, tonumber(granted or 0)))
end

-- The places in an owner's turns that each priority has.
local PLACES = 2 ^ 32

-- Put a batch behind its owner's others of the same priority.
local function take_turn(turns, batch, priority)
  local first = -priority * PLACES
  local last = redis.call('ZRANGE', turns, first + PLACES - 1, first, 'BYSCORE', 'REV', 'LIMIT', 0, 1, 'WITHSCORES')[2]
  redis.call('ZADD', turns, (last or first) + 1, batch)
end

-- The priority of the batch that has the next turn.
local function next_priority(turns)
  return -math.floor(redis.call('ZRANGE', turns, 0, 0, 'WITHSCORES')[2] / PLACES)
end

local function enqueue(batch, name)
  local owner, priority, level = fields_of(batch, 'owner', 'priority', 'level')
  if redis.call('ZSCORE', turns_key(name, level, owner), batch) then return end
  redis.call('ZADD', levels_key(name), level, level)
  redis.call('ZADD', owners_key(name, level), 'NX', 0, owner)
  take_turn(turns_key(name, level, owner), batch, priority)
end

-- Returns whether it was queued.
local function dequeue(batch, name)
  local owner, level = fields_of(batch, 'owner', 'level')
  if redis.call('ZREM', turns_key(name, level, owner), batch) == 0 then return false end
  if redis.call('EXISTS', turns_key(name, level, owner)) == 0 then redis.call('ZREM', owners_key(name, level), owner) end
  if redis.call('EXISTS', owners_key(name, level)) == 0 then redis.call('ZREM', levels_key(name), level) end
  return true
end

-- Move a batch to where its priority, and what its owner is granted, now put it.
local function reorder(batch)
  local queued = {}
  for name in pairs(rows_left(read_hash(batch_key(batch)))) do
    if dequeue(batch, name) then queued[#queued + 1] = name end
  end
  redis.call('HSET', batch_key(batch), 'level', level_of(batch))
  for _, name in ipairs(queued) do enqueue(batch, name) end
end

-- Put a running batch into the queues and the backlog.
local function admit(batch)
  local fields = read_hash(batch_key(batch))
  add_unbegun(fields, 1)
  for name, rows in pairs(rows_left(fields)) do
    add_backlog(name, rows)
    if rows > 0 then redis.call('ZADD', waiting_key(name), fields.queued or now, batch) end
    if has_waiting(batch, name) then enqueue(batch, name) end
    if tonumber(fields.priority) == DIRECT then return wake_routers('direct:' .. name) end
  end
  wake_routers()
end

-- The reverse. Its waiting parcels stay on their lists, for a retry.
local function withdraw(batch)
  local fields = read_hash(batch_key(batch))
  if not is_published(fields.state) then return end
  if fields.state == 'running' and not fields.paused then add_unbegun(fields, -1) end
  for name, rows in pairs(rows_left(fields)) do
    dequeue(batch, name)
    redis.call('ZREM', waiting_key(name), batch)
    if fields.state == 'running' and not fields.paused then add_backlog(name, -rows) end
  end
end

-- Pause a running batch for its "user", or for want of "tokens", "room" or its "program".
local function set_aside(batch, why)
  withdraw(batch)
  redis.call('HSET', batch_key(batch), 'paused', why)
  if why == 'tokens' then redis.call('ZADD', OUT_OF_TOKENS, (today + 1) * 86400000, batch) end
  if why == 'room' then redis.call('ZADD', POSTPONED, now + 2000, batch) end
end

-- The pause does not count in its rate.
local function unpause(batch)
  local owner, silent = fields_of(batch, 'owner', 'silent')
  local shortage = silent and 'program' or shortage_of(owner)
  if shortage then return set_aside(batch, shortage) end
  local done = rows_done(batch)
  redis.call('HDEL', batch_key(batch), 'paused')
  if redis.call('HEXISTS', batch_key(batch), 'started') == 1 then
    redis.call('HSET', batch_key(batch), 'window_at', now, 'window_rows', done, 'mark_at', now, 'mark_rows', done)
  end
  reorder(batch)
  admit(batch)
end

local function drop_retry(batch)
  redis.call('HDEL', batch_key(batch), 'retry', 'retry_id', 'retry_order', 'retry_next', 'retry_cause', 'reopened')
  redis.call('ZREM', RETRYING, batch)
end

local function finish(batch, state)
  withdraw(batch)
  set_holding('rows', redis.call('HGET', batch_key(batch), 'owner'), batch, 0)
  redis.call('HSET', batch_key(batch), 'state', state, 'finished', now)
  redis.call('HDEL', batch_key(batch), 'paused', 'open', 'silent', 'over_quota')
  if state == 'completed' then redis.call('HDEL', batch_key(batch), 'admin_paused') end
  drop_retry(batch)
  for _, index in ipairs({DEADLINES, POSTPONED, OUT_OF_TOKENS, PROGRAMS}) do redis.call('ZREM', index, batch) end
  local keep_ms = redis.call('HGET', batch_key(batch), 'keep_ms')
  redis.call('ZADD', keep_ms and EXPIRY or ENDED, now + (keep_ms or 0), batch)
  if redis.call('ZADD', UNCOLLECTED, 'XX', 'CH', 0, batch) == 1 then wake_routers('collect') end
  publish_end(batch)
end

-- Readers call this as well as the sweep, so that a deadline holds while no service runs.
local function enforce_deadline(batch)
  local deadline = tonumber(redis.call('ZSCORE', DEADLINES, batch))
  if deadline and deadline <= now then finish(batch, 'expired') end
end

-- Admit a batch, or complete it if it has nothing to do. Its rate is measured from here.
local function start_running(batch)
  redis.call('HSET', batch_key(batch), 'state', 'running', 'settled', rows_done(batch), 'queued', now)
  redis.call('HDEL', batch_key(batch), 'paused', 'admin_paused', 'restarts', 'started', 'finished',
    'mark_at', 'mark_rows', 'window_at', 'window_rows')
  drop_retry(batch)
  start_filling(batch)
  admit(batch)
  local owner, total, open = fields_of(batch, 'owner', 'total', 'open')
  set_holding('rows', owner, batch, total - rows_done(batch))
  if rows_done(batch) == tonumber(total) and not open then finish(batch, 'completed') end
end

-- The highest level at which batches wait for a model name, of those `below` one if that is given.
local function top_level(name, below)
  return tonumber(redis.call('ZRANGE', levels_key(name), (below or DIRECT) - 1, '-inf', 'BYSCORE', 'REV', 'LIMIT', 0, 1)[1])
end

-- What a parcel with these payloads takes in Redis.
local function parcel_memory(rows, records) return 200 + #rows + #(records or '') end

local NAME_COPIES = 10 -- of a model's name, in the keys and fields that a batch has for it

-- about: {parcel, rows, and optionally name, seats, facets, replica, and counts if its results are known}
local function add_parcel(batch, about, rows, records)
  local parcel = about.parcel
  redis.call('HSET', parcels_key(batch), parcel, rows)
  redis.call('HINCRBY', batch_key(batch), 'parcels', 1)
  redis.call('HINCRBY', batch_key(batch), 'total', about.rows)
  if about.name then redis.call('HSET', parcels_key(batch), parcel .. ':name', about.name) end
  if about.seats then redis.call('HSET', parcels_key(batch), parcel .. ':seats', about.seats) end
  local index = about.facets and (parcel == 0 and {rows = {}, size = 0} or index_of(batch))
  if index then
    count_facets(batch, index, about.facets)
    index_parcel(batch, index, parcel, about.facets)
  end
  if about.counts then
    redis.call('HSET', results_key(batch), parcel, records)
    redis.call('RPUSH', sealed_key(batch), parcel)
    for counter, count in pairs(about.counts) do redis.call('HINCRBY', batch_key(batch), counter, count) end
  else
    local entry = parcel .. ':' .. about.rows
    if (about.replica or '') ~= '' then
      redis.call('RPUSH', begun_key(batch, about.name), string.format('%s:%.0f:%s', entry, now, about.replica))
    else
      redis.call('RPUSH', (about.replica and unplaced_key or todo_key)(batch, about.name), entry)
    end
    redis.call('HINCRBY', batch_key(batch), 'left:' .. about.name, about.rows)
  end
end
