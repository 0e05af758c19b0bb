#!lua flags=no-writes
-- args: file, name (a chunk's, or its number in the file)
-- returns: {the file's number of chunks or -1, its storage, that chunk or ""}; nil if the file is gone

local chunks, storage = unpack(redis.call('HMGET', file_key(args.file), 'chunks', 'storage'))
if not storage then return nil end
local name = redis.call('HGET', chunks_key(args.file), 'at:' .. args.name) or args.name
return {
  tonumber(chunks or -1),
  redis.call('HGET', STORAGES, storage) or '',
  redis.call('HGET', chunks_key(args.file), name) or '',
}
