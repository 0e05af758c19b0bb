#!lua flags=allow-oom
-- Hear from an open batch's program, which keeps the batch alive, and tell it what has new results.
--
-- args: batch, progress (JSON), unbegun (a model name -> the calls that are still to come), ended
--       (a replica -> its conversations that are over, as text), awaited (a flat list of each parcel
--       as text, and how many of its results have been read), and close (true to take no more)
-- returns: {its state, why it is paused or "", its parcels, its rows, the awaited parcels that have
--          other results now, those that no replica has taken yet}; nil if there is no such batch

local ENDS_KEPT, ENDS_MS = 1000, 60000

local batch = args.batch
enforce_deadline(batch)
local state, owner, open = fields_of(batch, 'state', 'owner', 'open')
if not is_published(state) then return nil end

-- They can start replicas, so no more count than the owner could queue.
local function count_unbegun()
  local fields, counted = read_hash(batch_key(batch)), {}
  for name, calls in pairs(args.close and {} or args.unbegun) do
    if fields['left:' .. name] and redis.call('HEXISTS', SERVED, name) == 1 then
      counted[name] = math.min(calls, limits_of(owner).max_pending_rows or calls)
    end
  end
  if not fields.paused then add_unbegun(fields, -1) end
  fields.unbegun = cjson.encode(counted)
  if not fields.paused then add_unbegun(fields, 1) end
  redis.call('HSET', batch_key(batch), 'unbegun', fields.unbegun)
end

if open then
  redis.call('HSET', batch_key(batch), 'program', args.progress, 'heard', now)
  redis.call('ZADD', PROGRAMS, now + SILENT_MS, batch)
  redis.call('HDEL', batch_key(batch), 'silent')
  if fields_of(batch, 'paused') == 'program' then unpause(batch) end
  count_unbegun()
  for replica, numbers in pairs(args.ended) do
    if redis.call('HEXISTS', REPLICAS, replica) == 1 then
      redis.call('RPUSH', ends_key(replica), batch .. ':' .. numbers)
      redis.call('LTRIM', ends_key(replica), -ENDS_KEPT, -1)
      redis.call('PEXPIRE', ends_key(replica), ENDS_MS)
    end
  end
end
if open and args.close then
  redis.call('HDEL', batch_key(batch), 'open', 'over_quota')
  redis.call('ZREM', PROGRAMS, batch)
  if rows_done(batch) == tonumber((fields_of(batch, 'total'))) then finish(batch, 'completed') end
end

local changed, waiting = {}, {}
for at = 1, #args.awaited, 2 do
  local parcel = args.awaited[at]
  local done = redis.call('HGET', work_key(batch, parcel), 'done')
  if done then
    if count_done(done) ~= args.awaited[at + 1] then changed[#changed + 1] = tonumber(parcel) end
  else
    table.insert(redis.call('HEXISTS', results_key(batch), parcel) == 1 and changed or waiting, tonumber(parcel))
  end
end
local current, paused, parcels, total = fields_of(batch, 'state', 'paused', 'parcels', 'total')
return {current, paused or '', tonumber(parcels), tonumber(total), changed, waiting}
