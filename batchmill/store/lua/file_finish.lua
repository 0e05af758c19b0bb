#!lua flags=allow-oom
-- Turn an upload into a file that its owner can see.
--
-- args: file, filename, bytes (as text), order (its chunks' names), and optionally keep_ms
-- returns: the file's fields, as JSON; nil if the upload has expired or lost a chunk; "other" if
--          it is a file already, of chunks in another order

local file, chunks = file_key(args.file), chunks_key(args.file)
local state, owner = unpack(redis.call('HMGET', file, 'state', 'uploader'))
if state == 'uploading' then
  for _, name in ipairs(args.order) do
    if redis.call('HEXISTS', chunks, name) == 0 then return nil end
  end
  for i, name in ipairs(args.order) do redis.call('HSET', chunks, 'at:' .. i - 1, name) end
  add_stored(owner, args.file, 0, #args.filename)
  redis.call('HSET', file, 'state', 'ready', 'owner', owner, 'filename', args.filename,
    'bytes', args.bytes, 'chunks', #args.order, 'created', now)
  redis.call('ZADD', files_key(owner), 0, args.file)
  redis.call('ZADD', FILE_AGES, now, args.file)
  redis.call('ZREM', FILE_EXPIRY, args.file)
  if args.keep_ms then
    redis.call('HSET', file, 'expires', now + args.keep_ms)
    redis.call('ZADD', FILE_EXPIRY, now + args.keep_ms, args.file)
  end
elseif state ~= 'ready' then
  return nil
end
for i, name in ipairs(args.order) do
  if redis.call('HGET', chunks, 'at:' .. i - 1) ~= name then return 'other' end
end
return cjson.encode(read_hash(file))
