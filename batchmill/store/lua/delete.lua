#!lua flags=allow-oom
-- Remove a batch or a staged batch, a bounded part in each call. The first call hides it, and a router
-- finishes the job if the caller does not. The ledger loses nothing.
--
-- args: batch, purged (whether its objects are gone), and optionally only: "staged" or "due", a
--       condition on starting to delete; and collected, once its cache has had its answers
-- returns: {1 if there is more to do, the URL of a storage to purge first or ""}; or having only
--          cancelled it, {0, "", the cache that must first get its answers}

local MAX_PARCELS = 500
local HOUR_MS = 3600000

local batch = args.batch
local fields = read_hash(batch_key(batch))
if args.only == 'due' and not is_published(fields.state) and ticket_state(batch) == 'validating' then
  -- The next validator deletes this staged batch and starts one of the same id, which a purge would hit.
  redis.call('ZADD', EXPIRY, 'XX', now + HOUR_MS, batch)
  return {0, ''}
end
if not args.only and not is_published(fields.state) then drop_ticket(batch) end
if fields.state and fields.state ~= 'deleting' then
  if args.only == 'staged' and fields.state ~= 'staged' then return {0, ''} end
  local due = tonumber(redis.call('ZSCORE', EXPIRY, batch))
  if args.only == 'due' and not (due and due <= now) then return {0, ''} end
  local cache = not args.collected and cache_to_fill(batch)
  if cache then
    if fields.state == 'running' then finish(batch, 'cancelled') end
    return {0, '', cache}
  end

  stop_filling(batch)
  local only_results = args.only == 'due' and (fields.keep_ms or fields.emptied == fields.finished)
  if is_published(fields.state) and only_results and ticket_state(batch) then
    -- As with OpenAI, the batch's object outlives its files.
    redis.call('HSET', ticket_key(batch), 'final', cjson.encode(fields))
    end_ticket(batch, 'retired')
  elseif is_published(fields.state) then
    drop_ticket(batch)
    unlist_batch(batch, fields.owner, fields.key)
  end
  withdraw(batch)
  for name in pairs(rows_left(fields)) do redis.call('UNLINK', waiting_lists(batch, name)) end
  if fields.uploader or fields.owner then drop_holdings(fields.uploader or fields.owner, batch) end
  if fields.unbilled and fields.state ~= 'completed' then -- its caller has had part of an answer
    local unbilled = cjson.decode(fields.unbilled)
    add_to_ledger(fields.owner, unbilled.model, unbilled.used)
  end
  redis.call('HSET', batch_key(batch), 'state', 'deleting')
  for _, index in ipairs({ENDED, DEADLINES, POSTPONED, OUT_OF_TOKENS, RETRYING, REORDERING, PROGRAMS}) do
    redis.call('ZREM', index, batch)
  end
  redis.call('ZADD', EXPIRY, now, batch)
  if fields.state == 'running' then publish_end(batch) end
end

for _, parcel in ipairs(redis.call('SRANDMEMBER', open_key(batch), MAX_PARCELS)) do
  close_parcel(batch, parcel)
end
if redis.call('EXISTS', open_key(batch)) == 1 then return {1, ''} end
if fields.storage and not args.purged then return {1, storage_of(batch)} end

redis.call('UNLINK', batch_key(batch), parcels_key(batch), results_key(batch), sealed_key(batch), deltas_key(batch))
redis.call('ZREM', EXPIRY, batch)
return {0, ''}
