#!lua
-- Start an upload, or add to it. The start comes before any object is written, so that the sweep
-- can find them all. A full Redis refuses this.
--
-- args: file, owner, idle_ms (how long it may wait for the next chunk), and one of: start, with
--       declared (opaque) and expected (its bytes) if it is to come in parts; a chunk's name and
--       bytes; a part that is whole, and about (opaque); or nothing
-- payload: the chunk
-- returns: the URL of its storage, or ""; nil if the upload has expired

local file = file_key(args.file)
if args.start and redis.call('EXISTS', file) == 0 then
  local memory = KEYS_MEMORY + #(args.declared or '')
  local refusal = room_error(args.owner, args.expected or 0, memory)
  if refusal then return refusal end
  add_stored(args.owner, args.file, 0, memory)
  redis.call('SET', FORMAT, args.format, 'NX')
  redis.call('HSET', file, 'state', 'uploading', 'readers', 0, 'uploader', args.owner, 'storage',
    redis.call('GET', STORAGE) or '')
  if args.declared then redis.call('HSET', file, 'declared', args.declared, 'opened', now) end
end
local state, storage = unpack(redis.call('HMGET', file, 'state', 'storage'))
if state ~= 'uploading' then return nil end

if args.name and redis.call('HEXISTS', chunks_key(args.file), args.name) == 0 then
  local refusal = room_error(args.owner, args.bytes, parcel_memory(ARGV[2]))
  if refusal then return refusal end
  add_stored(args.owner, args.file, args.bytes, parcel_memory(ARGV[2]))
  redis.call('HSET', chunks_key(args.file), args.name, ARGV[2])
end
if args.part and redis.call('HSET', parts_key(args.file), args.part, args.about) == 1 then
  add_stored(args.owner, args.file, 0, parcel_memory(args.about))
end
redis.call('ZADD', FILE_EXPIRY, now + args.idle_ms, args.file)
return redis.call('HGET', STORAGES, storage) or ''
