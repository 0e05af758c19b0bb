#!lua flags=allow-oom
-- Move a cursor over a batch's results, and name the parcels to read there.
--
-- args: batch, position and rest (the cursor's), count (the most parcels to pass), scan (0, or
--       what the last call gave), and once (true to name no parcel that a retry has listed again,
--       or is about to)
-- returns: {state, retries, total, the next sealed parcels, the new position, what follows, its
--          list of {parcel, rows done}, the new rest, the next scan}; nil if there is no such
--          batch. There follow
--          "more": further sealed parcels, in the next call;
--          "open": open parcels, while the batch runs; a scan other than "0" gives more of them;
--          "rest": the next parcels that were never sealed, once it has ended;
--          "end": none
local MAX_SEALED, MAX_SCANNED = 512, 1000

local batch, position, rest, sealed, list = args.batch, args.position, args.rest, {}, {}
enforce_deadline(batch)
local fields = read_hash(batch_key(batch))
if not is_published(fields.state) then return nil end
local function reply(follows, scan)
  local retries, total = tonumber(fields.retries or 0), tonumber(fields.total)
  return {fields.state, retries, total, sealed, position, follows, list, rest, scan or '0'}
end
if args.once and fields.retry then return reply('open') end -- its parcels are being rewritten

-- A retry lists a parcel again when it reopens it, and again when it is sealed.
local function is_last_listing(parcel)
  return position > tonumber(redis.call('HGET', parcels_key(batch), parcel .. ':reopened') or -1)
end

for _, parcel in ipairs(redis.call('LRANGE', sealed_key(batch), position, position + MAX_SEALED - 1)) do
  local current = not (args.once and fields.before) or is_sealed(batch, parcel) and is_last_listing(parcel)
  if current and tonumber(parcel) >= rest then sealed[#sealed + 1] = tonumber(parcel) end
  position = position + 1
  if #sealed == args.count then break end
end
if position < redis.call('LLEN', sealed_key(batch)) then return reply('more') end

if fields.state == 'running' then
  local scan, open = unpack(redis.call('SSCAN', open_key(batch), args.scan, 'COUNT', MAX_SCANNED))
  for i, parcel in ipairs(open) do
    local done = redis.call('HGET', work_key(batch, parcel), 'done')
    list[i] = {tonumber(parcel), count_done(done)}
  end
  return reply('open', scan)
end

while rest < math.min(args.rest + MAX_SCANNED, fields.parcels) and #list < args.count do
  if not is_sealed(batch, rest) then list[#list + 1] = {rest, 0} end
  rest = rest + 1
end
return reply(rest > args.rest and 'rest' or 'end')
