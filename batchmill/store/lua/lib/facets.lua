-- A batch's index of facets: how many rows have each, in all and in each parcel. A commit
-- touches many parcels, so it only notes their changes, and each is indexed once, as it is closed.

-- Parcels in one string, which Lua copies at each change. This is part of the stored format.
local FACET_GROUP = 128
local MAX_FACETS = 500 -- beyond so many, further labels and error codes are left out
local UNINDEXED = 'unindexed' -- stored like a facet: 1 for a parcel that has such notes

local function facet_field(facet, group) return 'facet:' .. group .. ':' .. facet end

-- Nil if damage has cost the batch its index, or it was stored without one.
local function index_of(batch)
  local stored = redis.call('HGET', parcels_key(batch), 'facets')
  return stored and cjson.decode(stored) or nil
end

-- Add to the batch's counts. gained: a facet -> rows
local function count_facets(batch, index, gained)
  for facet, rows in pairs(gained) do
    if not index.rows[facet] and (index.size < MAX_FACETS or not (facet:find('^label:') or facet:find('^error:'))) then
      index.rows[facet], index.size = 0, index.size + 1
    end
    if index.rows[facet] then index.rows[facet] = index.rows[facet] + rows end
  end
  redis.call('HSET', parcels_key(batch), 'facets', cjson.encode(index))
end

-- Add to a parcel's counts, of those facets that the batch's have.
local function index_parcel(batch, index, parcel, gained)
  local group, at = tostring(math.floor(parcel / FACET_GROUP)), parcel % FACET_GROUP + 1
  local key, fields, changes, written = parcels_key(batch), {}, {}, {}
  for facet, rows in pairs(gained) do
    if rows ~= 0 and (index.rows[facet] or facet == UNINDEXED) then
      fields[#fields + 1], changes[#changes + 1] = facet_field(facet, group), rows
    end
  end
  if #fields == 0 then return end
  for i, bytes in ipairs(redis.call('HMGET', key, unpack(fields))) do
    bytes = bytes or ''
    if #bytes < at then bytes = bytes .. string.rep('\0', at - #bytes) end
    local count = math.min(math.max(bytes:byte(at) + changes[i], 0), 255)
    written[2 * i - 1], written[2 * i] = fields[i], bytes:sub(1, at - 1) .. string.char(count) .. bytes:sub(at + 1)
  end
  redis.call('HSET', key, unpack(written))
end

-- note: as `gained_key` has it
local function note_facets(batch, index, parcel, note)
  if redis.call('APPEND', gained_key(batch, parcel), note) == #note then index_parcel(batch, index, parcel, {[UNINDEXED] = 1}) end
end

-- What an open parcel's commits have changed, which its counts in the index do not show yet.
local function unindexed_facets(batch, parcel)
  local notes, gained = redis.call('GET', gained_key(batch, parcel)) or '', {}
  for _, its in ipairs(cjson.decode('[{}' .. notes .. ']')) do
    for facet, rows in pairs(its) do gained[facet] = (gained[facet] or 0) + rows end
  end
  return gained
end

-- For a parcel that is about to be closed.
local function index_commits(batch, parcel)
  local index = index_of(batch)
  if not index then return end
  local gained = unindexed_facets(batch, parcel)
  if next(gained) then gained[UNINDEXED] = -1 end
  index_parcel(batch, index, parcel, gained)
end
