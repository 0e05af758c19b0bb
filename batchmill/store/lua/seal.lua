#!lua flags=allow-oom
-- Replace a full parcel's committed records with one compressed object, and end its lease.
--
-- args: batch, parcel, token, records (how many the payload holds)
-- payload: the records; or nothing if they are too large for one value, which leaves them as they are
-- returns: 1 if it is sealed; 0 if the lease is gone or the payload is not the whole parcel;
--          -1 if the batch is gone

if not is_published(state_of(args.batch)) then return -1 end
if not holds_lease(args) then return is_sealed(args.batch, args.parcel) and 1 or 0 end
local done = redis.call('HGET', work_key(args.batch, args.parcel), 'done')
if count_done(done) < #done or args.records ~= #done then return 0 end

if not ARGV[2] then
  drop_lease(args.batch, args.parcel)
  redis.call('HSET', work_key(args.batch, args.parcel), 'unsealed', 1)
  return 1
end
local uploader, priority = fields_of(args.batch, 'uploader', 'priority')
if uploader and tonumber(priority) ~= DIRECT then
  add_holding('memory', uploader, args.batch, #ARGV[2] - redis.call('HSTRLEN', results_key(args.batch), args.parcel))
end
index_commits(args.batch, args.parcel)
close_parcel(args.batch, args.parcel)
redis.call('HDEL', parcels_key(args.batch), args.parcel .. ':done', args.parcel .. ':names')
redis.call('HSET', results_key(args.batch), args.parcel, ARGV[2])
redis.call('RPUSH', sealed_key(args.batch), args.parcel)
return 1
