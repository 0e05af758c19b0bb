#!lua
-- Find the segment that takes a cache's next answers of one kind, or start one. This comes before
-- any object is written, so that a delete can find them all.
--
-- args: cache, token, segment (an id for a new one), kind (a digest of the payload), and entries and
--       blocks (one that has so many of either takes no more)
-- payload: its origin
-- returns: {its id, the URL of its storage or "", its blocks, its index or ""}; nil without the lease

if not holds_cache(args.cache, args.token) then return nil end
local storage = redis.call('GET', STORAGE)
local id = redis.call('HGET', cache_key(args.cache), 'open:' .. args.kind)
local entries, blocks, its_storage, index = unpack(redis.call('HMGET', segment_key(id or ''), 'entries', 'blocks', 'storage', 'index'))
local has_room = id and tonumber(entries) < args.entries and tonumber(blocks) < args.blocks and its_storage == storage
if not has_room and id ~= args.segment then
  id, blocks, index = args.segment, 0, nil
  local memory = KEYS_MEMORY / 2 + #ARGV[2]
  redis.call('HSET', segment_key(id), 'cache', args.cache, 'kind', args.kind, 'origin', ARGV[2],
    'entries', 0, 'blocks', 0, 'bytes', 0, 'memory', memory)
  if storage then redis.call('HSET', segment_key(id), 'storage', storage) end
  redis.call('HSET', cache_key(args.cache), 'open:' .. args.kind, id)
  redis.call('ZADD', segments_key(args.cache), 0, id)
  add_stored(redis.call('HGET', cache_key(args.cache), 'owner'), args.cache, 0, memory)
end
redis.call('ZADD', SEGMENT_AGES, now, id)
redis.call('ZADD', CACHE_AGES, now, args.cache)
return {id, storage and redis.call('HGET', STORAGES, storage) or '', tonumber(blocks), index or ''}
