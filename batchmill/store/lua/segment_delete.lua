#!lua flags=allow-oom
-- Remove a segment. The first call hides it, and a router finishes the job if the caller does not.
--
-- args: segment, purged (whether its objects are gone), and optionally unused_since, a condition on
--       starting to delete
-- returns: the URL of a storage to purge before calling again, or nil

local id = args.segment
local cache, kind, entries, bytes, memory, storage, deleting =
  unpack(redis.call('HMGET', segment_key(id), 'cache', 'kind', 'entries', 'bytes', 'memory', 'storage', 'deleting'))
if cache and not deleting then
  if is_spared(SEGMENT_AGES, id, args.unused_since) then return nil end
  redis.call('HSET', segment_key(id), 'deleting', 1)
  redis.call('ZREM', segments_key(cache), id)
  redis.call('ZADD', SEGMENT_AGES, 0, id)
  if is_live_cache(cache) then
    local owner, open = unpack(redis.call('HMGET', cache_key(cache), 'owner', 'open:' .. kind))
    if open == id then redis.call('HDEL', cache_key(cache), 'open:' .. kind) end
    redis.call('HINCRBY', cache_key(cache), 'entries', 0 - entries)
    add_stored(owner, cache, 0 - bytes, 0 - memory)
  end
end

local url = storage and redis.call('HGET', STORAGES, storage)
if url and not args.purged then return url end
redis.call('UNLINK', segment_key(id))
redis.call('ZREM', SEGMENT_AGES, id)
return nil
