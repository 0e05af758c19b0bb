#!lua flags=allow-oom
-- Add to the answers that are being streamed. Only one lease ever writes for a batch, so a row
-- that runs again can repeat nothing.
--
-- args: model, writes (a list of {batch, parcel, token, number (from 0), used (its tokens so far)})
-- payloads: one for each write
-- returns: for each write, 1 if its lease holds and its caller is still there, else 0

local kept = {}
for i, write in ipairs(args.writes) do
  local batch = write.batch
  local state, writer = fields_of(batch, 'state', 'writer')
  kept[i] = state == 'running' and holds_lease(write) and 1 or 0
  if kept[i] == 1 and (writer or write.token) == write.token then
    redis.call('HSET', batch_key(batch), 'unbilled', cjson.encode({model = args.model, used = write.used}))
    if #ARGV[i + 1] > 0 and redis.call('LLEN', deltas_key(batch)) == write.number then
      redis.call('HSET', batch_key(batch), 'writer', write.token)
      redis.call('RPUSH', deltas_key(batch), ARGV[i + 1])
      redis.pcall('PUBLISH', 'batchmill:written', batch)
    end
  end
end
return kept
