#!lua
-- Add a parcel to a draft, which nothing else can see until it is published. This is the one
-- script that a full Redis refuses.
--
-- args: batch, parcel (from 0, in order), rows, draft_ms, and either name or counts
-- payloads: the packed rows; with counts, their packed records too
-- returns: 1, or 0 if the draft has expired

local state = state_of(args.batch)
if redis.call('HEXISTS', key.parcels(args.batch), args.parcel) == 1 then return 1 end
if state ~= 'draft' and (state or args.parcel > 0) then return 0 end

redis.call('SET', FORMAT, args.format, 'NX')
redis.call('HSET', key.batch(args.batch), 'state', 'draft', 'format', args.format)
redis.call('ZADD', EXPIRY, now + args.draft_ms, args.batch)
redis.call('HSET', key.parcels(args.batch), args.parcel, ARGV[2])
redis.call('HINCRBY', key.batch(args.batch), 'parcels', 1)
redis.call('HINCRBY', key.batch(args.batch), 'total', args.rows)
if args.name then
  redis.call('RPUSH', key.todo(args.batch, args.name), args.parcel .. ':' .. args.rows)
  redis.call('HINCRBY', key.batch(args.batch), 'left:' .. args.name, args.rows)
else
  redis.call('HSET', key.results(args.batch), args.parcel, ARGV[3])
  redis.call('RPUSH', key.sealed(args.batch), args.parcel)
  for counter, count in pairs(args.counts) do
    redis.call('HINCRBY', key.batch(args.batch), counter, count)
  end
end
return 1
