#!lua flags=allow-oom
-- End a validation. The ticket is accepted if its batch is published, and else fails with the
-- errors. If it has tries left and its window is open, it is instead tried again after its lease.
--
-- args: batch, token, tries (how many a ticket gets with errors of this kind)
-- payload: the errors

local batch = args.batch
local ticket = read_hash(ticket_key(batch))
if ticket.token ~= args.token then return end

if is_published(state_of(batch)) then
  stop_validating(batch)
  redis.call('HSET', ticket_key(batch), 'state', 'accepted')
  redis.call('ZADD', DEADLINES, 'XX', ticket.expires, batch) -- the window counts from the request
  if ticket.keep_ms then
    redis.call('HSET', batch_key(batch), 'keep_ms', ticket.keep_ms)
    local finished = redis.call('HGET', batch_key(batch), 'finished')
    if finished and redis.call('ZREM', ENDED, batch) == 1 then
      redis.call('ZADD', EXPIRY, finished + ticket.keep_ms, batch)
    end
  end
  redis.call('HDEL', ticket_key(batch), 'errors')
  return
end

local tries = redis.call('HINCRBY', ticket_key(batch), 'tries', 1)
add_stored(ticket.owner, ticket_key(batch), 0, #ARGV[2] - #(ticket.errors or ''))
redis.call('HSET', ticket_key(batch), 'errors', ARGV[2])
redis.call('HDEL', ticket_key(batch), 'token')
if tries >= args.tries or tonumber(ticket.expires) <= now then end_ticket(batch, 'failed') end
