#!lua flags=allow-oom
-- Replace a full parcel's staged records with one compressed object, and end its lease.
--
-- args: batch, parcel, token, records (how many the payload holds)
-- payload: the packed records
-- returns: 1, or 0 if the lease is gone or the payload is not the whole parcel

if not holds(args) or not is_published(state_of(args.batch)) then return 0 end
local done = redis.call('HGET', key.work(args.batch, args.parcel), 'done')
if count_undone(done) > 0 or args.records ~= #done then return 0 end

drop_lease(args.batch, args.parcel)
redis.call('HSET', key.results(args.batch), args.parcel, ARGV[2])
redis.call('RPUSH', key.sealed(args.batch), args.parcel)
redis.call('SREM', key.open(args.batch), args.parcel)
redis.call('UNLINK', key.work(args.batch, args.parcel), key.staged(args.batch, args.parcel))
return 1
