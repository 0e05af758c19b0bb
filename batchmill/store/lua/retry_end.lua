#!lua flags=allow-oom
-- Let a batch run again, with a new budget of restarts. A retry that has failed is undone instead,
-- if it has reopened no parcel. Otherwise it stays, to be taken up when its lease has run out.
--
-- args: batch, token, and either cause (of its failure) or optionally model (that it names),
--       escalation (the step that it is, as JSON) and is_sample
-- returns: 1 if it is still stored, else 0
local batch = args.batch
local fields = read_hash(batch_key(batch))
if fields.state ~= 'running' or fields.retry ~= args.token then return fields.retry and 1 or 0 end

if not args.cause then
  redis.call('HSET', batch_key(batch), 'retried', fields.retry_id or '', 'retry_model', args.model or '')
  if args.escalation then
    local chosen = (fields.escalated or 0) + fields.total - rows_done(batch)
    redis.call('HSET', batch_key(batch), 'escalation', args.escalation, 'to_escalate', chosen)
    if args.is_sample then redis.call('HDEL', batch_key(batch), 'speed') end
  end
  reorder(batch)
  start_running(batch)
elseif fields.reopened then
  redis.call('HSET', batch_key(batch), 'retry_cause', args.cause)
  return 1
elseif fields.before == 'running' then
  drop_retry(batch)
else
  finish(batch, fields.before)
  redis.call('HSET', batch_key(batch), 'finished', fields.finished)
end
return 0
