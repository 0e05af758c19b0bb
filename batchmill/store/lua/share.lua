#!lua flags=allow-oom
-- Grant an API replica its part of one limit on an owner's open requests. It gets what the others
-- have not been granted, less what they wait for, up to an equal part each.
--
-- args: owner, kind, limit, replica, held (which it keeps in any case), wanted, keep_ms
-- returns: how many it may have open

local key, others = slots_key(args.owner, args.kind), {}
for replica, text in pairs(read_hash(key)) do
  local share = cjson.decode(text)
  if replica == args.replica or share.deadline <= now then
    redis.call('HDEL', key, replica)
  else
    others[#others + 1] = share
  end
end

local equal, free, spare = math.floor(args.limit / (#others + 1)), args.limit, args.limit
for _, share in ipairs(others) do
  free = free - share.granted
  spare = spare - math.max(share.granted, math.min(share.wanted, equal))
end
local granted = math.max(0, math.min(args.wanted, free, math.max(spare, equal)))
if args.wanted > 0 then
  local share = {granted = math.max(granted, args.held), wanted = args.wanted, deadline = now + args.keep_ms}
  redis.call('HSET', key, args.replica, cjson.encode(share))
  redis.call('PEXPIRE', key, args.keep_ms)
end
return granted
