#!lua flags=no-writes
-- The next parcels whose answers a batch's cache lacks. Once the batch has ended, the last of them
-- are those that were never sealed, which are no more than the replicas held.
--
-- args: batch, most
-- returns: {parcels, the place in the sealed list after them, 1 if there are more, a mark of the
--          batch's end if they are its last or else "", 1 if only rows that were retried can be
--          new}; nil if there are none
local batch = args.batch
if not cache_to_fill(batch) then return nil end
local state, collected, retries, whole = fields_of(batch, 'state', 'collected', 'retries', 'collected_whole')
local parcels = redis.call('LRANGE', sealed_key(batch), collected, collected + args.most - 1)
local after = collected + #parcels
local has_more = after < redis.call('LLEN', sealed_key(batch))
local is_last = state ~= 'running' and not has_more
if #parcels == 0 and not is_last then return nil end
for _, parcel in ipairs(is_last and redis.call('SMEMBERS', open_key(batch)) or {}) do parcels[#parcels + 1] = parcel end
for i, parcel in ipairs(parcels) do parcels[i] = tonumber(parcel) end
return {parcels, after, has_more and 1 or 0, is_last and (retries or '0') or '', whole and 1 or 0}
