#!lua
-- Start a staged batch, which nothing else can see until it is published. This comes before any object
-- is written, so that the sweep can find them all. A full Redis refuses this and `stage`.
--
-- args: batch, owner, idle_ms, inline (true to keep its rows and records in Redis in any case),
--       counted (true if it counts as stored bytes)
-- payload: its options, as JSON
-- returns: the URL of its storage, or ""

if not state_of(args.batch) then
  local refusal = args.counted and room_error(args.owner, #ARGV[2], #ARGV[2] + KEYS_MEMORY)
  if refusal then return refusal end
  if args.counted then add_stored(args.owner, args.batch, #ARGV[2], #ARGV[2] + KEYS_MEMORY) end
  redis.call('SET', FORMAT, args.format, 'NX')
  redis.call('HSET', batch_key(args.batch), 'state', 'staged', 'format', args.format,
    'uploader', args.owner, 'options', ARGV[2])
  redis.call('ZADD', EXPIRY, now + args.idle_ms, args.batch)
  local storage = not args.inline and redis.call('GET', STORAGE)
  if storage then redis.call('HSET', batch_key(args.batch), 'storage', storage) end
end
return storage_of(args.batch)
