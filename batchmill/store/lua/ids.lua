#!lua flags=no-writes
-- args: batch, group
-- returns: {the batch's storage, the ids of the rows in that group of parcels or ""}, or nil if
-- the batch never had any

if redis.call('HEXISTS', batch_key(args.batch), 'has_ids') == 0 then return nil end
return {storage_of(args.batch), redis.call('HGET', parcels_key(args.batch), 'ids:' .. args.group) or ''}
