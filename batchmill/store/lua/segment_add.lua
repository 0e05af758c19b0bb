#!lua
-- Add blocks to a segment, and replace its index.
--
-- args: cache, token, segment, first (the number of the first block), entries, bytes
-- payloads: the digests of the request's fields, each block, and the index
-- returns: 1; 0 if the lease is gone; -1 if the segment is

local key = segment_key(args.segment)
local blocks, index, request, deleting = unpack(redis.call('HMGET', key, 'blocks', 'index', 'request', 'deleting'))
if not blocks or deleting then return -1 end
if index == ARGV[#ARGV] then return 1 end
if not holds_cache(args.cache, args.token) or tonumber(blocks) ~= args.first then return 0 end

local memory = #ARGV[#ARGV] - #(index or '') + #ARGV[2] - #(request or '')
for at = 3, #ARGV - 1 do
  redis.call('HSET', key, args.first + at - 3, ARGV[at])
  memory = memory + 64 + #ARGV[at]
end
local written = redis.call('HINCRBY', cache_key(args.cache), 'writes', 1)
redis.call('HSET', key, 'index', ARGV[#ARGV], 'request', ARGV[2], 'blocks', args.first + #ARGV - 3, 'written', written)
for field, more in pairs({entries = args.entries, bytes = args.bytes, memory = memory}) do
  redis.call('HINCRBY', key, field, more)
end
redis.call('HINCRBY', cache_key(args.cache), 'entries', args.entries)
add_stored(redis.call('HGET', cache_key(args.cache), 'owner'), args.cache, args.bytes, memory)
return 1
