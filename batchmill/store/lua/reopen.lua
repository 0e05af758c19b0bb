#!lua
-- Give a parcel new rows and take some of its results away, so that those rows run again. Their
-- tokens and flags stay counted until new results replace them.
--
-- args: batch, token, parcel, done (a 0 or 1 for each row), succeeded and failed (results taken),
--       seats if the rows to run average more than one, and name if they are for another model
-- payloads: the rows, and the records that are kept
-- returns: 1; 0 if another retry or a cancel has come in between; -1 if the batch is gone

local batch, parcel = args.batch, args.parcel
local state, retry = unpack(redis.call('HMGET', batch_key(batch), 'state', 'retry'))
if not is_published(state) then return -1 end
if state ~= 'running' or retry ~= args.token then return 0 end
if redis.call('HGET', batch_key(batch), 'reopened') == args.token .. parcel then return 1 end

local name = redis.call('HGET', parcels_key(batch), parcel .. ':name')
local leased, unsealed = unpack(redis.call('HMGET', work_key(batch, parcel), 'token', 'unsealed'))
local entry, is_listed = parcel .. ':' .. #args.done, not (leased or unsealed or is_sealed(batch, parcel))
if args.name and args.name ~= name then
  if is_listed then redis.call('LREM', todo_key(batch, name), 1, entry) end
  local unfinished = count_undone(args.done) - args.succeeded - args.failed
  redis.call('HINCRBY', batch_key(batch), 'left:' .. name, 0 - unfinished)
  name, is_listed = args.name, false
  redis.call('HINCRBY', batch_key(batch), 'left:' .. name, unfinished)
  redis.call('HSET', parcels_key(batch), parcel .. ':name', name)
end
if not is_listed then redis.call('RPUSH', todo_key(batch, name), entry) end
close_parcel(batch, parcel)
redis.call('HSET', parcels_key(batch), parcel, ARGV[2], parcel .. ':done', args.done)
redis.call('HSET', results_key(batch), parcel, ARGV[3])
redis.call('HSET', parcels_key(batch), parcel .. ':reopened', redis.call('RPUSH', sealed_key(batch), parcel) - 1)
redis.call('HDEL', parcels_key(batch), parcel .. ':seats')
if args.seats then redis.call('HSET', parcels_key(batch), parcel .. ':seats', args.seats) end

redis.call('HSET', batch_key(batch), 'reopened', args.token .. parcel)
redis.call('HINCRBY', batch_key(batch), 'left:' .. name, args.succeeded + args.failed)
for _, outcome in ipairs({'succeeded', 'failed'}) do
  redis.call('HINCRBY', batch_key(batch), outcome, 0 - args[outcome])
  redis.call('HINCRBY', batch_key(batch), 'redo:' .. outcome, args[outcome])
end
return 1
