#!lua
-- Add to a staged batch the ids of the rows in a group of its parcels.
--
-- args: batch, group, first (its first parcel), bytes
-- payload: the ids
-- returns: 1, or 0 if the staged batch has expired

if state_of(args.batch) ~= 'staged' or redis.call('HEXISTS', parcels_key(args.batch), args.first) == 0 then return 0 end
if redis.call('HEXISTS', parcels_key(args.batch), 'ids:' .. args.group) == 1 then return 1 end
local owner = fields_of(args.batch, 'uploader')
local refusal = holding_error('memory', owner, #ARGV[2])
if refusal then return refusal end

add_stored(owner, args.batch, args.bytes, #ARGV[2])
redis.call('HSET', parcels_key(args.batch), 'ids:' .. args.group, ARGV[2])
redis.call('HINCRBY', batch_key(args.batch), 'id_groups', 1)
redis.call('HSET', batch_key(args.batch), 'has_ids', 1)
return 1
