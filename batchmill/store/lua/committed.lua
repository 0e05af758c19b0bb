#!lua flags=no-writes
-- Read on in the committed records of a parcel that is too large for one reply of `parcels`.
--
-- args: batch, parcel, first, last, and reopened as `parcels` gave it
-- returns: the next records; nil if the parcel has been sealed or reopened since

local MAX_BYTES = 8 * 2 ^ 20

local reopened = redis.call('HGET', parcels_key(args.batch), args.parcel .. ':reopened') or ''
if reopened ~= args.reopened or redis.call('LLEN', committed_key(args.batch, args.parcel)) < args.last then return nil end
return (committed_records(args.batch, args.parcel, args.first, args.last, MAX_BYTES))
