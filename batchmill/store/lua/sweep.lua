#!lua flags=allow-oom
-- Requeue parcels whose leases have run out, end batches at their deadlines, and forget services
-- and replicas that fell silent.
--
-- returns: the number of leases ended

local MOST = 500

for _, batch in ipairs(redis.call('ZRANGE', DEADLINES, '-inf', now, 'BYSCORE', 'LIMIT', 0, MOST)) do
  enforce_deadline(batch)
end

local expired = redis.call('ZRANGE', LEASES, '-inf', now, 'BYSCORE', 'LIMIT', 0, MOST)
for _, lease in ipairs(expired) do requeue(lease:match('(.*):(%d+)')) end
if #expired > 0 then wake_routers() end

for _, members in ipairs({SERVICES, REPLICAS}) do
  for id, entry in pairs(read_hash(members)) do
    if cjson.decode(entry).deadline <= now then redis.call('HDEL', members, id) end
  end
end
return #expired
