-- A batch's index of facets: how many rows have each, in all and in each parcel.

-- Parcels in one string, which Lua copies at each change. This is part of the stored format.
local FACET_GROUP = 128
local MAX_FACETS = 500 -- beyond so many, further labels and error codes are left out

local function facet_field(facet, group) return 'facet:' .. group .. ':' .. facet end

-- Nil if damage has cost the batch its index, or it was stored without one.
local function index_of(batch)
  local stored = redis.call('HGET', parcels_key(batch), 'facets')
  return stored and cjson.decode(stored) or nil
end

-- changes: a list of {parcel, facets (name -> rows gained)}
local function index_facets(batch, changes)
  local index, strings = index_of(batch), {}
  if not index then return end
  for _, change in ipairs(changes) do
    local group, at = math.floor(change.parcel / FACET_GROUP), change.parcel % FACET_GROUP + 1
    for facet, rows in pairs(change.facets or {}) do
      local is_open_ended = facet:find('^label:') or facet:find('^error:')
      if not index.rows[facet] and (index.size < MAX_FACETS or not is_open_ended) then
        index.rows[facet], index.size = 0, index.size + 1
      end
      if index.rows[facet] then
        index.rows[facet] = index.rows[facet] + rows
        local field = facet_field(facet, group)
        local bytes = strings[field] or redis.call('HGET', parcels_key(batch), field) or ''
        bytes = bytes .. string.rep('\0', at - #bytes)
        local count = math.min(math.max(bytes:byte(at) + rows, 0), 255)
        strings[field] = bytes:sub(1, at - 1) .. string.char(count) .. bytes:sub(at + 1)
      end
    end
  end
  for field, bytes in pairs(strings) do redis.call('HSET', parcels_key(batch), field, bytes) end
  redis.call('HSET', parcels_key(batch), 'facets', cjson.encode(index))
end
