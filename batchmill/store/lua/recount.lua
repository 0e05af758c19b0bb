#!lua flags=allow-oom
-- Set the counters of a batch that a retry holds to what its results add up to, now that some are
-- lost. Their tokens were spent all the same, so they count as replaced.
--
-- args: batch, token, counts, tokens (the names of the counters of tokens)

local batch = batch_key(args.batch)
local fields = read_hash(batch)
if fields.state ~= 'running' or fields.retry ~= args.token then return end

local counts = args.counts
counts.failed = rows_done(args.batch) - counts.succeeded
for _, name in ipairs(args.tokens) do
  redis.call('HINCRBY', batch, 'replaced:' .. name, (fields[name] or 0) - counts[name])
end
for name in pairs(fields) do
  local kind = name:match('^%a+')
  if kind == 'flag' or kind == 'fingerprint' or kind == 'redo' or kind == 'quarantined' or kind == 'shared'
    or kind == 'confidence' or kind == 'reused' or kind == 'escalated' then
    redis.call('HDEL', batch, name)
  end
end
for name, count in pairs(counts) do redis.call('HSET', batch, name, count) end
redis.call('HDEL', parcels_key(args.batch), 'facets') -- nothing says which the lost results had
