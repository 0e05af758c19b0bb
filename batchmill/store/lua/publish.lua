#!lua flags=allow-oom
-- Queue a staged batch, all at once.
--
-- args: batch, kind, parcels, owner, priority, digest, labels, bytes (of the labels that are new),
--       and optionally key, deadline_ms, keep_ms (how long after its end to delete it) and open
--       (true if a program will add its calls); and if it has a cache, cache: {name, id (for a new one), note,
--       models (a name that rows use -> its model)}
-- returns: {batch, digest or ""} of the batch that has the key, which may be an earlier one;
--          nil if the staged batch has expired or lost a parcel
local batch = args.batch
local fields = read_hash(batch_key(batch))
if is_published(fields.state) then return {batch, fields.digest} end
if fields.state ~= 'staged' or tonumber(fields.parcels or 0) ~= args.parcels then return nil end
local earlier = args.key and redis.call('HGET', KEYED, length_prefixed(args.owner) .. args.key)
if earlier then return {earlier, redis.call('HGET', batch_key(earlier), 'digest') or ''} end
local priority = (args.kind == 'direct' or args.kind == 'streamed') and DIRECT or args.priority
local refusal = admission_error(args.owner, fields.to_run or 0, priority == DIRECT)
  or (args.bytes > 0 and room_error(args.owner, args.bytes, args.bytes))
if refusal then return refusal end

add_stored(args.owner, batch, args.bytes, args.bytes)
redis.call('HSET', parcels_key(batch), 'labels', args.labels)
redis.call('HDEL', batch_key(batch), 'options', 'to_run', 'id_groups', 'saved')
if args.key then
  redis.call('HSET', KEYED, length_prefixed(args.owner) .. args.key, batch)
  redis.call('HSET', batch_key(batch), 'key', args.key)
end
redis.call('HSET', batch_key(batch), 'created', now, 'owner', args.owner, 'kind', args.kind, 'priority', priority,
  'digest', args.digest, 'parcels', args.parcels, 'total', fields.total or 0)
redis.call('HSET', batch_key(batch), 'level', level_of(batch))
redis.call('ZREM', EXPIRY, batch)
if args.open then
  redis.call('HSET', batch_key(batch), 'open', 1, 'program', '{}', 'heard', now)
  redis.call('ZADD', PROGRAMS, now + SILENT_MS, batch)
end
if args.keep_ms then redis.call('HSET', batch_key(batch), 'keep_ms', args.keep_ms) end
if args.kind == 'listed' then list_batch(batch, args.owner) end
if args.deadline_ms then redis.call('ZADD', DEADLINES, now + args.deadline_ms, batch) end
if args.cache then
  local cache = use_cache(args.owner, args.cache.name, args.cache.id)
  redis.call('HSET', batch_key(batch), 'cache', args.cache.name, 'cache_id', cache, 'cache_note', args.cache.note,
    'collected', redis.call('LLEN', sealed_key(batch)))
  for name, saved in pairs(cjson.decode(fields.saved or '{}')) do
    add_to_ledger(args.owner, args.cache.models[name] or name, saved, true)
  end
end
start_running(batch)
return {batch, args.digest}
