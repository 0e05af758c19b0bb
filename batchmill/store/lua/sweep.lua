#!lua flags=allow-oom
-- Requeue parcels whose leases have run out, end batches at their deadlines, let postponed ones
-- and those that wait for a quota try again, and deal with programs, services and replicas that fell silent.
--
-- args: restarts, rows_per_restart
-- returns: the number of leases ended

-- The replica may have died of one of the suspects that it had started and not finished.
local function take_back(batch, parcel)
  local work = read_hash(work_key(batch, parcel))
  local suspects, was_alone = cjson.decode(work.suspects or '{}'), false
  for slot, suspicion in pairs(cjson.decode(work.running or '{}')) do
    if work.done:sub(slot + 1, slot + 1) == '0' then
      was_alone = was_alone or suspicion.kills > (suspects[slot] and suspects[slot].kills or 0)
      suspects[slot] = suspicion
    end
  end
  if next(suspects) then redis.call('HSET', work_key(batch, parcel), 'suspects', cjson.encode(suspects)) end
  if work.token then
    redis.call('HSET', work_key(batch, parcel), 'losses', (work.losses or 0) + 1, 'lost:' .. work.token, 1)
  end
  if was_alone then charge_restart(batch, args) end
  requeue(batch, parcel)
end

for _, batch in ipairs(up_to(DEADLINES, now)) do enforce_deadline(batch) end

-- Its program may only be held up, as by an outage, so the batch waits for a while with no replica.
local ABANDONED_MS = 600000
for _, batch in ipairs(up_to(PROGRAMS, now)) do
  if redis.call('HSETNX', batch_key(batch), 'silent', 1) == 0 then
    finish(batch, 'cancelled')
  else
    redis.call('ZADD', PROGRAMS, now + ABANDONED_MS, batch)
    if not fields_of(batch, 'paused') then set_aside(batch, 'program') end
  end
end

local WAITS_IN = {storage = POSTPONED, room = POSTPONED, tokens = OUT_OF_TOKENS}
for _, index in ipairs({POSTPONED, OUT_OF_TOKENS}) do
  for _, batch in ipairs(up_to(index, now)) do
    local paused, retry = fields_of(batch, 'paused', 'retry')
    if not retry then redis.call('ZREM', index, batch) end
    if WAITS_IN[paused] == index and not retry then unpause(batch) end
  end
end

for _, batch in ipairs(up_to(REORDERING, now)) do
  redis.call('ZREM', REORDERING, batch)
  if state_of(batch) == 'running' then reorder(batch) end
end

local expired = up_to(LEASES, now)
for _, lease in ipairs(expired) do take_back(lease:match('(.*):(%d+)')) end
if #expired > 0 then
  redis.call('HINCRBY', TOTALS, cjson.encode({'', 'lease_expiries'}), #expired)
  wake_routers()
end

for _, members in ipairs({SERVICES, REPLICAS}) do
  for id, entry in pairs(read_hash(members)) do
    if cjson.decode(entry).deadline <= now then redis.call('HDEL', members, id) end
  end
end
return #expired
