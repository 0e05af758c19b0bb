#!lua
-- Record that a batch is to be made from a file, for any validator to take up.
--
-- args: batch, owner, file, window_ms, and optionally key and keep_ms (of its results)
-- payload: the request
-- returns: the batch that has the key, which may be an earlier one; nil if the owner has no such file

local ticket = ticket_key(args.batch)
local earlier = redis.call('EXISTS', ticket) == 1 and args.batch
  or args.key and redis.call('HGET', KEYED, length_prefixed(args.owner) .. args.key)
if earlier then return earlier end
local state, owner = unpack(redis.call('HMGET', file_key(args.file), 'state', 'owner'))
if state ~= 'ready' or owner ~= args.owner then return nil end
local refusal = admission_error(owner, 1) or room_error(owner, #ARGV[2], #ARGV[2] + KEYS_MEMORY)
if refusal then return refusal end

add_stored(owner, ticket, #ARGV[2], #ARGV[2] + KEYS_MEMORY)
redis.call('HSET', ticket, 'state', 'validating', 'owner', owner, 'file', args.file,
  'order', ARGV[2], 'created', now, 'expires', now + args.window_ms)
if args.keep_ms then redis.call('HSET', ticket, 'keep_ms', args.keep_ms) end
if args.key then
  redis.call('HSET', ticket, 'key', args.key)
  redis.call('HSET', KEYED, length_prefixed(owner) .. args.key, args.batch)
end
redis.call('HINCRBY', file_key(args.file), 'readers', 1)
redis.call('ZADD', FILE_AGES, now, args.file)
list_batch(args.batch, owner)
redis.call('ZADD', VALIDATING, now, args.batch)
return args.batch
