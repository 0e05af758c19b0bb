#!lua flags=allow-oom
-- Turn an upload into a file that its owner can see.
--
-- args: file, owner, filename, bytes (as text), chunks, and optionally keep_ms, and order (the
--       chunks' names, if it came in parts)
-- returns: the file's fields, as JSON; nil if the upload has expired or lost a chunk

local file = file_key(args.file)
local state = redis.call('HGET', file, 'state')
if state == 'uploading' and (args.order or redis.call('HLEN', chunks_key(args.file)) == args.chunks) then
  for i, name in ipairs(args.order or {}) do redis.call('HSET', chunks_key(args.file), 'at:' .. i - 1, name) end
  redis.call('UNLINK', parts_key(args.file))
  redis.call('HSET', file, 'state', 'ready', 'owner', args.owner, 'filename', args.filename,
    'bytes', args.bytes, 'chunks', args.chunks, 'created', now)
  redis.call('ZADD', files_key(args.owner), 0, args.file)
  redis.call('ZADD', FILE_AGES, now, args.file)
  redis.call('ZREM', FILE_EXPIRY, args.file)
  if args.keep_ms then
    redis.call('HSET', file, 'expires', now + args.keep_ms)
    redis.call('ZADD', FILE_EXPIRY, now + args.keep_ms, args.file)
  end
elseif state ~= 'ready' then
  return nil
end
return cjson.encode(read_hash(file))
