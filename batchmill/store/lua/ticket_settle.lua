#!lua flags=allow-oom
-- End a validation. The ticket is accepted if its batch is published, and else fails if there are
-- errors. With neither, it is left for another attempt, unless its window has closed.
--
-- args: batch, token
-- payload: optionally, the errors

local batch = args.batch
local ticket = read_hash(api_key.ticket(batch))
if ticket.token ~= args.token then return end

if is_published(state_of(batch)) then
  stop_validating(batch)
  redis.call('HSET', api_key.ticket(batch), 'state', 'accepted')
  redis.call('ZADD', DEADLINES, 'XX', ticket.expires, batch) -- the window counts from the request
  if ticket.keep_ms then
    redis.call('HSET', key.batch(batch), 'keep_ms', ticket.keep_ms)
    local finished = redis.call('HGET', key.batch(batch), 'finished')
    if finished and redis.call('ZREM', ENDED, batch) == 1 then
      redis.call('ZADD', EXPIRY, finished + ticket.keep_ms, batch)
    end
  end
elseif ARGV[2] then
  redis.call('HSET', api_key.ticket(batch), 'errors', ARGV[2])
  end_ticket(batch, 'failed')
elseif tonumber(ticket.expires) <= now then
  end_ticket(batch, 'expired')
end
