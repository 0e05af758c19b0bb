#!lua flags=allow-oom
-- Hold a batch that has ended or paused still, so that its parcels can be reopened. It takes no
-- commits until `retry_end`. A later retry takes over from one that was interrupted.
--
-- args: batch, token, request (the same each time that one call is sent again), and model (the name
--       that this retry and later ones move their rows to)
-- returns: {what it was: "running", "ended", why it was paused, or "retried" by that request, its
--          storage, that model or ""}; nil if there is no such batch

local batch = args.batch
local fields = read_hash(batch_key(batch))
if not is_published(fields.state) then return nil end
if args.request and fields.retried == args.request then return {'retried', ''} end
if fields.state == 'running' and not fields.paused then return {'running', ''} end
-- Which rows are to run is not known yet, so a retry is let in unless a quota is used up.
local refusal = not fields.retry
  and admission_error(fields.owner, 0, fields.state == 'running' and 0 or 1)
if refusal then return refusal end

withdraw(batch)
if fields.retry ~= args.token then
  redis.call('HINCRBY', batch_key(batch), 'retries', 1)
  redis.call('HINCRBY', batch_key(batch), 'noted_retries', 1) -- earlier releases note no places
end
redis.call('HSET', batch_key(batch), 'state', 'running', 'retry', args.token)
redis.call('HSETNX', batch_key(batch), 'paused', 'retry')
if not fields.retry then redis.call('HSET', batch_key(batch), 'before', fields.state) end
for _, index in ipairs({ENDED, EXPIRY, DEADLINES}) do redis.call('ZREM', index, batch) end
if args.model then redis.call('HSET', batch_key(batch), 'retry_model', args.model) end
return {fields.paused or 'ended', storage_of(batch), args.model or fields.retry_model or ''}
