#!lua flags=allow-oom
-- Let a batch run again, with a new budget of restarts. After a retry that failed, put the batch
-- back as it was instead, if no parcel has been reopened.
--
-- args: batch, token, request, failed

local fields = read_hash(batch_key(args.batch))
if fields.state ~= 'running' or fields.retry ~= args.token then return end

if not args.failed then
  if args.request then redis.call('HSET', batch_key(args.batch), 'retried', args.request) end
  start_running(args.batch)
elseif not fields.reopened and fields.before == 'running' then
  redis.call('HDEL', batch_key(args.batch), 'retry')
elseif not fields.reopened then
  finish(args.batch, fields.before)
  redis.call('HSET', batch_key(args.batch), 'finished', fields.finished)
end
