#!lua
-- Give a parcel new rows and take some of its results away, so that those rows run again. Their
-- tokens and flags stay counted until new results replace them.
--
-- args: batch, token, parcel, done (as its work key is to have it), names (of the models that it
--       goes to, in turn), left (a name -> the rows without a result that it gains), succeeded and
--       failed (results taken), alters (whether it changes answers outside an escalation),
--       bytes (that its rows gain), and seats if the rows to run average more than one
-- payloads: the rows, and the records that are kept
-- returns: 1; 0 if the retry's lease is gone; -1 if the batch is gone
local batch, parcel = args.batch, args.parcel
local state, retry, next_parcel = fields_of(batch, 'state', 'retry', 'retry_next')
if not is_published(state) then return -1 end
if state ~= 'running' or retry ~= args.token then return 0 end
if parcel < tonumber(next_parcel or 0) then return 1 end

local uploader = fields_of(batch, 'uploader')
if uploader then
  local before = redis.call('HSTRLEN', parcels_key(batch), parcel) + redis.call('HSTRLEN', results_key(batch), parcel)
  local growth = #ARGV[2] + #ARGV[3] - before
  local refusal = growth > 0 and holding_error('memory', uploader, growth, ANSWERS_SLACK)
  if refusal then return refusal end
  add_stored(uploader, batch, args.bytes, growth)
end

local own, names = unpack(redis.call('HMGET', parcels_key(batch), parcel .. ':name', parcel .. ':names'))
local leased, unsealed = unpack(redis.call('HMGET', work_key(batch, parcel), 'token', 'unsealed'))
local entry, waits = parcel .. ':' .. #args.done, not (leased or unsealed or is_sealed(batch, parcel))
local waits_for = waits and (names and cjson.decode(names)[1] or own)
if waits_for ~= args.names[1] then
  if waits then redis.call('LREM', todo_key(batch, waits_for), 1, entry) end
  redis.call('RPUSH', todo_key(batch, args.names[1]), entry)
end
index_commits(batch, parcel)
close_parcel(batch, parcel)
redis.call('HSET', parcels_key(batch), parcel, ARGV[2], parcel .. ':done', args.done, parcel .. ':names', cjson.encode(args.names))
redis.call('HSET', results_key(batch), parcel, ARGV[3])
redis.call('HSET', parcels_key(batch), parcel .. ':reopened', redis.call('RPUSH', sealed_key(batch), parcel) - 1)
redis.call('HDEL', parcels_key(batch), parcel .. ':seats')
if args.seats then redis.call('HSET', parcels_key(batch), parcel .. ':seats', args.seats) end
redis.call('HSET', batch_key(batch), 'reopened', 1, 'retry_next', parcel + 1)
if args.alters and fields_of(batch, 'escalation') then redis.call('HSET', batch_key(batch), 'altered', 1) end
for name, rows in pairs(args.left) do redis.call('HINCRBY', batch_key(batch), 'left:' .. name, rows) end
for _, outcome in ipairs({'succeeded', 'failed'}) do
  redis.call('HINCRBY', batch_key(batch), outcome, 0 - args[outcome])
  redis.call('HINCRBY', batch_key(batch), 'redo:' .. outcome, args[outcome])
end
return 1
