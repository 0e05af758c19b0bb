#!lua flags=no-writes
-- Find the next parcels that have a row of each facet. What the index does not know rules none out.
--
-- args: batch, facets, first (a parcel), count
-- returns: {the parcels, the parcel to go on from or -1}; nil if there is no such batch

local MAX_GROUPS, MAX_OPEN, MAX_NOTE_BYTES = 128, 256, 2 ^ 20

local batch = args.batch
local state, parcels = fields_of(batch, 'state', 'parcels')
if not is_published(state) then return nil end
parcels = tonumber(parcels)

local index, known = #args.facets > 0 and index_of(batch), {}
for _, facet in ipairs(index and args.facets or {}) do
  if (index.rows[facet] or index.size < MAX_FACETS) and (index.rows[facet] or 0) == 0 then return {{}, -1} end
  if index.rows[facet] then known[#known + 1] = facet end
end
table.sort(known, function(one, other) return index.rows[one] < index.rows[other] end)

local function bytes_of(facet, group) return redis.call('HGET', parcels_key(batch), facet_field(facet, group)) or '' end
local function next_counted(bytes, at) return bytes:find('[^%z]', at) or FACET_GROUP + 1 end

local found, parcel, open, noted = {}, args.first, 0, 0
local function goes_on() return #found < args.count and open < MAX_OPEN and noted < MAX_NOTE_BYTES end
for _ = 1, MAX_GROUPS do
  local group, strings = math.floor(parcel / FACET_GROUP), {}
  local start = group * FACET_GROUP
  local stop = math.min(start + FACET_GROUP, parcels)
  for i, facet in ipairs(known) do strings[i] = bytes_of(facet, group) end
  local unindexed = strings[1] and bytes_of(UNINDEXED, group) or ''
  while parcel < stop and goes_on() do
    local at = parcel - start + 1
    if strings[1] then at = math.min(next_counted(strings[1], at), next_counted(unindexed, at)) end
    parcel = start + at - 1
    if parcel >= stop then break end
    local has_all, gained = true, {}
    if (unindexed:byte(at) or 0) > 0 then
      gained, open = unindexed_facets(batch, parcel), open + 1
      noted = noted + redis.call('STRLEN', gained_key(batch, parcel))
    end
    for i, bytes in ipairs(strings) do has_all = has_all and (bytes:byte(at) or 0) + (gained[known[i]] or 0) > 0 end
    if has_all then found[#found + 1] = parcel end
    parcel = parcel + 1
  end
  if parcel >= parcels or not goes_on() then break end
end
return {found, parcel < parcels and parcel or -1}
