#!lua flags=no-writes
-- Read parcels with the results that they have. It stops early once the reply is large.
--
-- args: batch, parcels, with_rows, skip_sealed, and seen (parcel -> how many of its records to
--       leave out, if it is open)
-- returns: {how many of the parcels it got through, the batch's storage, a list of {parcel, name or
--          "", rows or "", records or "", committed records, done, first, last, reopened}}; nil
--          if there is no such batch. Of the committed records from first up to last, `committed` gives
--          any that did not fit.
--          Done is "sealed", or a 1 for each row that has a result, or "" for a parcel never claimed.
local MAX_BYTES = 8 * 2 ^ 20

local batch = args.batch
if not is_published(state_of(batch)) then return nil end

local passed, found, bytes = 0, {}, 0
for _, parcel in ipairs(args.parcels) do
  if bytes >= MAX_BYTES then break end
  passed = passed + 1
  local sealed = is_sealed(batch, parcel)
  if not (args.skip_sealed and sealed) then
    local seen, done = args.seen[tostring(parcel)], redis.call('HGET', work_key(batch, parcel), 'done')
    local unseen = seen and done and count_done(done) - seen
    local rows = args.with_rows and redis.call('HGET', parcels_key(batch), parcel) or ''
    local records = not unseen and redis.call('HGET', results_key(batch), parcel) or ''
    local last = redis.call('LLEN', committed_key(batch, parcel))
    local first = unseen and unseen > 0 and math.max(0, last - unseen) or 0
    local committed, more_bytes = committed_records(batch, parcel, first, last, MAX_BYTES)
    bytes = bytes + #rows + #records + more_bytes
    local name, reopened, place =
      unpack(redis.call('HMGET', parcels_key(batch), parcel .. ':name', parcel .. ':done', parcel .. ':reopened'))
    done = sealed and 'sealed' or done or reopened or ''
    found[#found + 1] = {parcel, name or '', rows, records, committed, done, first, last, place or ''}
  end
end
return {passed, storage_of(batch), found}
