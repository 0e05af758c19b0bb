#!lua flags=allow-oom
-- Forget old tickets, and find what else is due for deletion.
--
-- args: optionally retention_ms, how long to keep a batch after its end, and a file or a cache's
--       answers after their use
-- returns: {some batches and staged batches, some files and uploads, some caches, some segments,
--          the moment since which those two have not been used}

local TICKET_MS = 30 * 86400000 -- nobody can delete a ticket that has no batch

if args.retention_ms then
  for ages, expiry in pairs({[ENDED] = EXPIRY, [FILE_AGES] = FILE_EXPIRY}) do
    for _, id in ipairs(up_to(ages, now - args.retention_ms)) do
      redis.call('ZREM', ages, id)
      redis.call('ZADD', expiry, now, id)
    end
  end
end
for _, batch in ipairs(up_to(TICKET_AGES, now - (args.retention_ms or TICKET_MS))) do
  drop_ticket(batch)
end
local since = args.retention_ms and math.max(0, now - args.retention_ms) or 0
return {up_to(EXPIRY, now), up_to(FILE_EXPIRY, now), up_to(CACHE_AGES, since), up_to(SEGMENT_AGES, since), since}
