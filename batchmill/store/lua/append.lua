#!lua
-- Add a parcel to a batch that is open, and queue it. Parcels and rows are numbered without gaps,
-- so of two writers that offer the same numbers, one is told the next and tries again.
--
-- args: batch, writer (a token of this call's own), parcel, first (its first row's index), rows,
--       bytes, name, facets, and seats if its rows average more than one
-- payload: the rows
-- returns: {"added"}; {"taken", the next parcel, the next index}; {"closed"}; or {"retry"} while
--          a retry is choosing its rows; nil if there is no such batch
local batch = args.batch
local fields = read_hash(batch_key(batch))
if not is_published(fields.state) then return nil end
if redis.call('HGET', parcels_key(batch), args.parcel .. ':writer') == args.writer then return {'added'} end
if not fields.open or fields.retry then return {fields.open and 'retry' or 'closed'} end
if tonumber(fields.parcels) ~= args.parcel or tonumber(fields.total) ~= args.first then
  return {'taken', tonumber(fields.parcels), tonumber(fields.total)}
end
local refusal = holding_error('rows', fields.owner, args.rows) or room_error(fields.owner, args.bytes, parcel_memory(ARGV[2]))
if refusal then return refusal end

add_parcel(batch, args, ARGV[2])
redis.call('HSET', parcels_key(batch), args.parcel .. ':writer', args.writer)
add_stored(fields.owner, batch, args.bytes, parcel_memory(ARGV[2]))
set_holding('rows', fields.owner, batch, args.first + args.rows - rows_done(batch))
if not fields.paused then
  add_backlog(args.name, args.rows)
  redis.call('ZADD', waiting_key(args.name), 'NX', now, batch)
  enqueue(batch, args.name)
  wake_routers()
end
return {'added'}
