#!lua
-- Add a parcel to a draft.
--
-- args: batch, parcel (from 0), rows, bytes (unless it is a direct answer's), draft_ms, name (absent
--       for rows that can never run), and counts if its results are known already, or else seats
--       if its rows average more than one; and unless it is a single job's, facets (name -> rows)
-- payloads: the rows; with counts, their records too
-- returns: 1, or 0 if the draft has expired or lost an earlier parcel

local MAX_FIELDS = 256 -- no client of ours names so many models

if redis.call('HEXISTS', parcels_key(args.batch), args.parcel) == 1 then return 1 end
local state, owner, parcels, waiting =
  unpack(redis.call('HMGET', batch_key(args.batch), 'state', 'uploader', 'parcels', 'to_run'))
if state ~= 'draft' or tonumber(parcels or 0) ~= args.parcel then return 0 end
local is_new_name = args.name and redis.call('HEXISTS', batch_key(args.batch), 'left:' .. args.name) == 0
if is_new_name and redis.call('HLEN', batch_key(args.batch)) > MAX_FIELDS then return 0 end
local to_run = (waiting or 0) + (args.counts and 0 or args.rows)
local refusal = holding_error('rows', owner, to_run) or (args.bytes and holding_error('bytes', owner, args.bytes))
if refusal then return refusal end

add_bytes(owner, args.batch, args.bytes or 0)
redis.call('HSET', batch_key(args.batch), 'to_run', to_run)
redis.call('ZADD', EXPIRY, now + args.draft_ms, args.batch)
redis.call('HSET', parcels_key(args.batch), args.parcel, ARGV[2])
redis.call('HINCRBY', batch_key(args.batch), 'parcels', 1)
redis.call('HINCRBY', batch_key(args.batch), 'total', args.rows)
if args.name then redis.call('HSET', parcels_key(args.batch), args.parcel .. ':name', args.name) end
if args.seats then redis.call('HSET', parcels_key(args.batch), args.parcel .. ':seats', args.seats) end
if args.facets then
  if args.parcel == 0 then redis.call('HSET', parcels_key(args.batch), 'facets', '{"rows":{},"size":0,"tokens":0}') end
  index_facets(args.batch, {args}, args.counts and args.counts.completion_tokens)
end
if args.counts then
  redis.call('HSET', results_key(args.batch), args.parcel, ARGV[3])
  redis.call('RPUSH', sealed_key(args.batch), args.parcel)
  for counter, count in pairs(args.counts) do
    redis.call('HINCRBY', batch_key(args.batch), counter, count)
  end
else
  redis.call('RPUSH', todo_key(args.batch, args.name), args.parcel .. ':' .. args.rows)
  redis.call('HINCRBY', batch_key(args.batch), 'left:' .. args.name, args.rows)
end
return 1
