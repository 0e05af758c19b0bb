#!lua flags=allow-oom
-- Extend leases. End those whose batch has been cancelled, has expired or is being deleted, and
-- those whose rows have not begun while their batch is paused or another replica stands idle.
--
-- args: leases (a list of {batch, parcel as text, token, and if none of its rows has begun, spare: their
--       seats}, oldest first), lease_ms
-- returns: for each lease, 1 if it still holds, else 0

local function is_wanted_elsewhere(lease)
  if redis.call('HEXISTS', batch_key(lease.batch), 'paused') == 1 then return true end
  local name = redis.call('HGET', work_key(lease.batch, lease.parcel), 'name')
  if tonumber(redis.call('GET', idle_key(name)) or 0) <= 0 then return false end
  redis.call('DECRBY', idle_key(name), lease.spare)
  return true
end

local AT_ONCE = 1000

local deadline, extended = tostring(now + args.lease_ms), {}
local kept, states, gave = {}, {}, false
for i = #args.leases, 1, -1 do
  local lease = args.leases[i]
  states[lease.batch] = states[lease.batch] or state_of(lease.batch)
  kept[i] = 0
  if not holds_lease(lease) then
    forgive_loss(lease)
  elseif states[lease.batch] ~= 'running' and states[lease.batch] ~= 'completed' then
    requeue(lease.batch, lease.parcel)
  elseif lease.spare and is_wanted_elsewhere(lease) then
    redis.call('HINCRBY', work_key(lease.batch, lease.parcel), 'attempts', -1)
    requeue(lease.batch, lease.parcel)
    gave = true
  else
    extended[#extended + 1], extended[#extended + 2] = deadline, lease.batch .. ':' .. lease.parcel
    kept[i] = 1
  end
end
for at = 1, #extended, AT_ONCE do redis.call('ZADD', LEASES, unpack(extended, at, math.min(at + AT_ONCE - 1, #extended))) end
if gave then wake_routers() end
return kept
