#!lua flags=allow-oom
-- Remove a batch or a draft, a bounded part in each call. The first call hides it, and the sweep
-- finishes the job if the caller does not. The ledger is untouched.
--
-- args: batch, and optionally only: "draft" or "expired", a condition on starting to delete
-- returns: 1 when there is nothing more to do, else 0

local MOST_PARCELS = 500

local batch = args.batch
local fields = read_hash(key.batch(batch))
if fields.state and fields.state ~= 'deleting' then
  if args.only == 'draft' and fields.state ~= 'draft' then return 1 end
  local due = tonumber(redis.call('ZSCORE', EXPIRY, batch))
  if args.only == 'expired' and not (due and due <= now) then return 1 end

  withdraw(batch, fields)
  if fields.key then redis.call('HDEL', KEYED, quoted(fields.owner) .. fields.key) end
  redis.call('HSET', key.batch(batch), 'state', 'deleting')
  redis.call('ZREM', LISTED, batch)
  redis.call('ZADD', EXPIRY, now, batch)
  if fields.state == 'running' then announce_end(batch) end
end

for _, parcel in ipairs(redis.call('SPOP', key.open(batch), MOST_PARCELS)) do
  drop_lease(batch, parcel)
  redis.call('UNLINK', key.work(batch, parcel), key.staged(batch, parcel))
end
if redis.call('EXISTS', key.open(batch)) == 1 then return 0 end

redis.call('UNLINK', key.batch(batch), key.parcels(batch), key.results(batch), key.sealed(batch))
redis.call('ZREM', EXPIRY, batch)
return 1
