-- A ticket is what the HTTP API knows of a batch that it was asked for. It has the batch's id, and
-- stands in for the batch before that is published and after its results are deleted.

local function ticket_state(batch) return redis.call('HGET', ticket_key(batch), 'state') end

local function stop_validating(batch)
  if redis.call('ZREM', VALIDATING, batch) == 0 then return end
  redis.call('HDEL', ticket_key(batch), 'token')
  redis.call('HINCRBY', file_key(redis.call('HGET', ticket_key(batch), 'file')),
    'readers', -1)
  if state_of(batch) == 'staged' then redis.call('ZADD', EXPIRY, now, batch) end
end

local function end_ticket(batch, state)
  stop_validating(batch)
  redis.call('HSET', ticket_key(batch), 'state', state, 'ended', now)
  redis.call('ZADD', TICKET_AGES, now, batch)
end

local function drop_ticket(batch)
  local owner, its_key = unpack(redis.call('HMGET', ticket_key(batch), 'owner', 'key'))
  if not owner then return end
  stop_validating(batch)
  unlist_batch(batch, owner, its_key)
  drop_holdings(owner, ticket_key(batch))
  redis.call('ZREM', TICKET_AGES, batch)
  redis.call('UNLINK', ticket_key(batch))
end
