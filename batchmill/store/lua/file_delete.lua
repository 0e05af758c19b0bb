#!lua flags=allow-oom
-- Remove a file or an upload. The first call hides it, and a router finishes the job if the
-- caller does not. Its bytes stay, and count, for as long as a batch is being made from them.
--
-- args: file, purged (whether its objects are gone)
-- returns: the URL of a storage to purge before calling again, or nil

local file = file_key(args.file)
local fields = read_hash(file)
if fields.state and fields.state ~= 'deleting' then
  redis.call('HSET', file, 'state', 'deleting')
  if fields.owner then redis.call('ZREM', files_key(fields.owner), args.file) end
  redis.call('ZREM', FILE_AGES, args.file)
  redis.call('ZADD', FILE_EXPIRY, now, args.file)
end
if tonumber(fields.readers or 0) > 0 then return nil end
if fields.uploader then drop_holdings(fields.uploader, args.file) end

local storage = fields.storage and redis.call('HGET', STORAGES, fields.storage)
if storage and not args.purged then return storage end
redis.call('UNLINK', file, chunks_key(args.file), parts_key(args.file))
redis.call('ZREM', FILE_EXPIRY, args.file)
return nil
