#!lua
-- Add parcels to an open batch, and queue them. Parcels and rows are numbered without gaps, so those
-- that it has are passed over, and it stops at one that does not follow on, or that must wait for
-- its owner to have fewer pending rows.
--
-- args: batch, and parcels: a few as for `stage`, each with first (its first row's index); with
--       replica (the one that has their contexts, or "") if their rows have begun; and with model
--       (for the ledger) if their answers are from the cache
-- payloads: as for `stage`
-- returns: {its parcels, its rows, the error of a quota that waiting would not mend, or ""}; nil if
--          there is no such batch

local MAX_FIELDS = 1024 -- no client of ours names so many models

local batch = args.batch
local state, owner, open, paused = fields_of(batch, 'state', 'owner', 'open', 'paused')
if not is_published(state) then return nil end

local wakes = {}

-- Returns true to go on, or else any error.
local function append(about, rows, records)
  local parcels, total = fields_of(batch, 'parcels', 'total')
  if about.parcel < tonumber(parcels) then return true end
  if about.parcel > tonumber(parcels) or about.first ~= tonumber(total) then return nil end
  local is_new_name = not about.counts and redis.call('HEXISTS', batch_key(batch), 'left:' .. about.name) == 0
  local memory = parcel_memory(rows, records) + #(about.name or '') * (is_new_name and NAME_COPIES or 1)
  local refusal = room_error(owner, about.bytes, memory)
  if refusal or (is_new_name and redis.call('HLEN', batch_key(batch)) > MAX_FIELDS) then return refusal end
  if not about.counts and holding_error('rows', owner, about.rows) then
    redis.call('HSET', batch_key(batch), 'over_quota', 1)
    return quota_error('max_pending_rows', about.rows, limits_of(owner).max_pending_rows)
  end

  add_parcel(batch, about, rows, records)
  add_stored(owner, batch, about.bytes, memory)
  if about.counts then
    if about.model then add_to_ledger(owner, about.model, about.counts, true) end
    return true
  end
  redis.call('HDEL', batch_key(batch), 'over_quota')
  add_holding('rows', owner, batch, about.rows)
  if paused then return true end
  add_backlog(about.name, about.rows)
  redis.call('ZADD', waiting_key(about.name), 'NX', now, batch)
  enqueue(batch, about.name)
  wakes[about.replica or ''] = true
  return true
end

local at, outcome = 2, true
for _, about in ipairs(open and args.parcels or {}) do
  outcome = append(about, ARGV[at], about.counts and ARGV[at + 1])
  if outcome ~= true then break end
  at = at + (about.counts and 2 or 1)
end
for replica in pairs(wakes) do wake_routers(replica) end
local parcels, total = fields_of(batch, 'parcels', 'total')
return {tonumber(parcels), tonumber(total), type(outcome) == 'table' and outcome.err or ''}
