#!lua
-- Add parcels to a staged batch, in turn. One that is refused leaves those before it in place.
--
-- args: batch, idle_ms, and parcels: a few of {parcel (from 0), rows, bytes (unless it is a direct
--       answer's), name (absent for rows that can never run), and counts if its results are known
--       already, or else seats if its rows average more than one; and unless it is a single job's,
--       facets (name -> rows)}
-- payloads: each parcel's rows; with counts, its records too
-- returns: 1, or 0 if the staged batch has expired or lost an earlier parcel

local MAX_FIELDS = 256 -- no client of ours names so many models

local batch = args.batch

local function add_saved(name, counts)
  local saved = cjson.decode(fields_of(batch, 'saved') or '{}')
  saved[name] = saved[name] or {}
  for counter, count in pairs(counts) do
    if counter == 'succeeded' or counter:find('_tokens$') then saved[name][counter] = (saved[name][counter] or 0) + count end
  end
  redis.call('HSET', batch_key(batch), 'saved', cjson.encode(saved))
end

local function stage(about, rows, records)
  if redis.call('HEXISTS', parcels_key(batch), about.parcel) == 1 then return 1 end
  local state, owner, parcels, waiting = fields_of(batch, 'state', 'uploader', 'parcels', 'to_run')
  if state ~= 'staged' or tonumber(parcels or 0) ~= about.parcel then return 0 end
  local is_new_name = about.name and redis.call('HEXISTS', batch_key(batch), 'left:' .. about.name) == 0
  if is_new_name and redis.call('HLEN', batch_key(batch)) > MAX_FIELDS then return 0 end
  local to_run = (waiting or 0) + (about.counts and 0 or about.rows)
  local name_memory = #(about.name or '') * (is_new_name and NAME_COPIES or 1)
  local memory = parcel_memory(rows, records) + name_memory
  local refusal = holding_error('rows', owner, to_run) or (about.bytes and room_error(owner, about.bytes, memory))
  if refusal then return refusal end

  if about.bytes then add_stored(owner, batch, about.bytes, memory) end
  redis.call('HSET', batch_key(batch), 'to_run', to_run)
  redis.call('ZADD', EXPIRY, now + args.idle_ms, batch)
  add_parcel(batch, about, rows, records)
  if about.name and about.counts then add_saved(about.name, about.counts) end
  return 1
end

local at = 2
for _, about in ipairs(args.parcels) do
  local outcome = stage(about, ARGV[at], about.counts and ARGV[at + 1])
  if outcome ~= 1 then return outcome end
  at = at + (about.counts and 2 or 1)
end
return 1
