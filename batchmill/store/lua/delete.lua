#!lua flags=allow-oom
-- Remove a batch or a draft, a bounded part in each call. The first call hides it, and a router
-- finishes the job if the caller does not. The ledger is untouched.
--
-- args: batch, purged (whether its objects are gone), and optionally only: "draft" or "due", a
--       condition on starting to delete
-- returns: {1 if there is more to do, the URL of a storage to purge first or ""}

local MOST_PARCELS = 500

local batch = args.batch
local fields = read_hash(key.batch(batch))
if fields.state and fields.state ~= 'deleting' then
  if args.only == 'draft' and fields.state ~= 'draft' then return {0, ''} end
  local due = tonumber(redis.call('ZSCORE', EXPIRY, batch))
  if args.only == 'due' and not (due and due <= now) then return {0, ''} end

  withdraw(batch)
  for name in pairs(rows_left(fields)) do redis.call('UNLINK', key.todo(batch, name)) end
  if fields.key then redis.call('HDEL', KEYED, quoted(fields.owner) .. fields.key) end
  redis.call('HSET', key.batch(batch), 'state', 'deleting')
  for _, index in ipairs({LISTED, ENDED, DEADLINES, POSTPONED}) do
    redis.call('ZREM', index, batch)
  end
  redis.call('ZADD', EXPIRY, now, batch)
  if fields.state == 'running' then announce_end(batch) end
end

for _, parcel in ipairs(redis.call('SRANDMEMBER', key.open(batch), MOST_PARCELS)) do
  close_parcel(batch, parcel)
end
if redis.call('EXISTS', key.open(batch)) == 1 then return {1, ''} end
if fields.storage and not args.purged then return {1, storage_of(batch)} end

redis.call('UNLINK', key.batch(batch), key.parcels(batch), key.results(batch), key.sealed(batch))
redis.call('ZREM', EXPIRY, batch)
return {0, ''}
