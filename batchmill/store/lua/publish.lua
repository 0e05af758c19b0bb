#!lua flags=allow-oom
-- Turn a draft into a batch, all at once.
--
-- args: batch, parcels, owner, priority, digest, labels, bytes (of the labels that are new), and
--       optionally key, deadline_ms and keep_ms (a batch with keep_ms is not listed, and is
--       deleted that long after it ends)
-- returns: {batch, digest} of the batch that has the key, which may be an earlier one;
--          nil if the draft has expired or lost a parcel

local fields = read_hash(batch_key(args.batch))
if is_published(fields.state) then return {args.batch, fields.digest} end
if fields.state ~= 'draft' or tonumber(fields.parcels) ~= args.parcels then return nil end

local earlier = args.key and redis.call('HGET', KEYED, length_prefixed(args.owner) .. args.key)
if earlier then return {earlier, redis.call('HGET', batch_key(earlier), 'digest')} end
local refusal = admission_error(args.owner, args.priority, fields.to_run)
  or (args.bytes > 0 and holding_error('bytes', args.owner, args.bytes))
if refusal then return refusal end

if args.bytes > 0 then add_bytes(args.owner, args.batch, args.bytes) end
redis.call('HDEL', batch_key(args.batch), 'options', 'to_run', 'id_groups')
if args.key then
  redis.call('HSET', KEYED, length_prefixed(args.owner) .. args.key, args.batch)
  redis.call('HSET', batch_key(args.batch), 'key', args.key)
end
redis.call('HSET', batch_key(args.batch), 'created', now, 'owner', args.owner,
  'priority', args.priority, 'digest', args.digest, 'labels', args.labels)
redis.call('ZREM', EXPIRY, args.batch)
if args.keep_ms then
  redis.call('HSET', batch_key(args.batch), 'keep_ms', args.keep_ms)
else
  redis.call('ZADD', LISTED, now, args.batch)
  redis.call('ZADD', owned_key(args.owner), 0, args.batch)
end
if args.deadline_ms then redis.call('ZADD', DEADLINES, now + args.deadline_ms, args.batch) end
start_running(args.batch)
return {args.batch, args.digest}
