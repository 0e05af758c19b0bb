#!lua flags=no-writes
-- args: file, number
-- returns: {the file's number of chunks, its storage, that chunk or ""}; nil if the file is gone

local chunks, storage = unpack(redis.call('HMGET', api_key.file(args.file), 'chunks', 'storage'))
if not chunks then return nil end
return {
  tonumber(chunks),
  redis.call('HGET', STORAGES, storage) or '',
  redis.call('HGET', api_key.chunks(args.file), args.number) or '',
}
