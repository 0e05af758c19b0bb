#!lua flags=no-writes
-- Read the results that a reader has not seen. Sealing keeps the order of commits, so a count for
-- each parcel tells what is new, whether the parcel is still open or not.
--
-- args: batch, position (sealed parcels read), seen (parcel -> records read while it was open)
-- returns: {state, more, a list of {parcel, packed records}, a list of {parcel, new records}},
--          where more is 1 if there may be further results already; nil if there is no such batch

local MOST_PARCELS = 16

local state = state_of(args.batch)
if not is_published(state) then return nil end

local sealed, staged = {}, {}
local last = args.position + MOST_PARCELS - 1
for i, parcel in ipairs(redis.call('LRANGE', key.sealed(args.batch), args.position, last)) do
  sealed[i] = {tonumber(parcel), redis.call('HGET', key.results(args.batch), parcel)}
end
if #sealed == MOST_PARCELS then return {state, 1, sealed, staged} end

-- Open parcels are bounded by what replicas have held at once, not by the batch's size.
for _, parcel in ipairs(redis.call('SMEMBERS', key.open(args.batch))) do
  local records = redis.call('LRANGE', key.staged(args.batch, parcel), args.seen[parcel] or 0, -1)
  if #records > 0 then staged[#staged + 1] = {tonumber(parcel), records} end
end
return {state, 0, sealed, staged}
