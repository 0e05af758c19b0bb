#!lua flags=no-writes
-- Read a range of parcels with the results that they have.
--
-- args: batch, start, count, skip_sealed
-- returns: {the batch's number of parcels, its storage, a list of {parcel, name or "", rows,
--          records or "", staged records}}; nil if there is no such batch

local batch = args.batch
if not is_published(state_of(batch)) then return nil end

local total, found = tonumber(redis.call('HGET', key.batch(batch), 'parcels')), {}
for parcel = args.start, math.min(args.start + args.count, total) - 1 do
  if not (args.skip_sealed and is_sealed(batch, parcel)) then
    found[#found + 1] = {
      parcel,
      redis.call('HGET', key.parcels(batch), parcel .. ':name') or '',
      redis.call('HGET', key.parcels(batch), parcel),
      redis.call('HGET', key.results(batch), parcel) or '',
      redis.call('LRANGE', key.staged(batch, parcel), 0, -1),
    }
  end
end
return {total, storage_of(batch), found}
