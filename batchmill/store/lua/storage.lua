#!lua flags=allow-oom
-- Choose where new batches keep their rows and records. Batches refer to a storage by its id, so
-- giving an id a new URL moves them all.
--
-- args: id and url, or neither to keep them in Redis; or peek, to change nothing
-- returns: the URL in use until now, or nil

local before = redis.call('HGET', STORAGES, redis.call('GET', STORAGE) or '')
if args.id then
  redis.call('HSET', STORAGES, args.id, args.url)
  redis.call('SET', STORAGE, args.id)
elseif not args.peek then
  redis.call('DEL', STORAGE)
end
return before
