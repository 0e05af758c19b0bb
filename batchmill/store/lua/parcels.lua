#!lua flags=no-writes
-- Read a range of parcels with the results that they have.
--
-- args: batch, start, count, skip_sealed
-- returns: {the batch's number of parcels, a list of {packed rows, packed records or ""
--          if not sealed, staged records}}; nil if there is no such batch

if not is_published(state_of(args.batch)) then return nil end

local total, found = tonumber(redis.call('HGET', key.batch(args.batch), 'parcels')), {}
for parcel = args.start, math.min(args.start + args.count, total) - 1 do
  if not (args.skip_sealed and redis.call('HEXISTS', key.results(args.batch), parcel) == 1) then
    found[#found + 1] = {
      redis.call('HGET', key.parcels(args.batch), parcel),
      redis.call('HGET', key.results(args.batch), parcel) or '',
      redis.call('LRANGE', key.staged(args.batch, parcel), 0, -1),
    }
  end
end
return {total, found}
