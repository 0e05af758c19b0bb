#!lua
-- Add a parcel to a staged batch.
--
-- args: batch, parcel (from 0), rows, bytes (unless it is a direct answer's), idle_ms, name (absent
--       for rows that can never run), and counts if its results are known already, or else seats
--       if its rows average more than one; and unless it is a single job's, facets (name -> rows)
-- payloads: the rows; with counts, their records too
-- returns: 1, or 0 if the staged batch has expired or lost an earlier parcel

local MAX_FIELDS = 256 -- no client of ours names so many models
local NAME_COPIES = 10 -- in the keys and fields that a batch has for each model

if redis.call('HEXISTS', parcels_key(args.batch), args.parcel) == 1 then return 1 end
local state, owner, parcels, waiting = fields_of(args.batch, 'state', 'uploader', 'parcels', 'to_run')
if state ~= 'staged' or tonumber(parcels or 0) ~= args.parcel then return 0 end
local is_new_name = args.name and redis.call('HEXISTS', batch_key(args.batch), 'left:' .. args.name) == 0
if is_new_name and redis.call('HLEN', batch_key(args.batch)) > MAX_FIELDS then return 0 end
local to_run = (waiting or 0) + (args.counts and 0 or args.rows)
local name_memory = #(args.name or '') * (is_new_name and NAME_COPIES or 1)
local memory = parcel_memory(ARGV[2], ARGV[3]) + name_memory
local refusal = holding_error('rows', owner, to_run) or (args.bytes and room_error(owner, args.bytes, memory))
if refusal then return refusal end

if args.bytes then add_stored(owner, args.batch, args.bytes, memory) end
redis.call('HSET', batch_key(args.batch), 'to_run', to_run)
redis.call('ZADD', EXPIRY, now + args.idle_ms, args.batch)
add_parcel(args.batch, args, ARGV[2], ARGV[3])
return 1
