#!lua flags=allow-oom
-- Extend leases. End those whose batch has been cancelled, has expired or is being deleted, and
-- those whose rows have not begun while their batch is paused or another replica stands idle.
--
-- args: leases (oldest first, a flat list of each one's batch, parcel as text, and token), spare
--       ("batch:parcel" -> the seats of one whose rows have not begun), lease_ms, and to be a
--       heartbeat too, replica (its id) and alive_ms
-- payload: with replica, what it says about itself, as JSON
-- returns: the places, from 0, of the leases that no longer hold

local AT_ONCE = 1000

if args.replica then
  if not stored_format then redis.call('SET', FORMAT, args.format) end
  keep_alive(REPLICAS, args.replica, ARGV[2], args.alive_ms)
end

local function is_wanted_elsewhere(batch, parcel, seats)
  if redis.call('HEXISTS', batch_key(batch), 'paused') == 1 then return true end
  local name = redis.call('HGET', work_key(batch, parcel), 'name')
  if tonumber(redis.call('GET', idle_key(name)) or 0) <= 0 then return false end
  redis.call('DECRBY', idle_key(name), seats)
  return true
end

local leases, deadline = args.leases, string.format('%.0f', now + args.lease_ms)
local lost, extended, states, gave = {}, {}, {}, false
for at = #leases - 2, 1, -3 do
  local batch, parcel, token = leases[at], leases[at + 1], leases[at + 2]
  local id, holds = batch .. ':' .. parcel, false
  states[batch] = states[batch] or state_of(batch)
  if redis.call('HGET', work_key(batch, parcel), 'token') ~= token then
    forgive_loss({batch = batch, parcel = parcel, token = token})
  elseif states[batch] ~= 'running' and states[batch] ~= 'completed' then
    requeue(batch, parcel)
  elseif args.spare[id] and is_wanted_elsewhere(batch, parcel, args.spare[id]) then
    redis.call('HINCRBY', work_key(batch, parcel), 'attempts', -1)
    requeue(batch, parcel)
    gave = true
  else
    holds, extended[#extended + 1], extended[#extended + 2] = true, deadline, id
  end
  if not holds then lost[#lost + 1] = (at - 1) / 3 end
end
for at = 1, #extended, AT_ONCE do redis.call('ZADD', LEASES, unpack(extended, at, math.min(at + AT_ONCE - 1, #extended))) end
if gave then wake_routers() end
return lost
