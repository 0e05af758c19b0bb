-- A batch's index of facets: how many rows have each, in all and in each parcel.

-- Parcels in one string, which Lua copies at each change. This is part of the stored format.
local FACET_GROUP = 128
local MAX_FACETS = 500 -- beyond so many, further labels and error codes are left out

local function facet_field(facet, group) return 'facet:' .. group .. ':' .. facet end

-- changes: a list of {parcel, facets (name -> rows gained)}; tokens: the completion tokens gained
local function index_facets(batch, changes, tokens)
  local stored = redis.call('HGET', parcels_key(batch), 'facets')
  if not stored then return end
  local index, strings = cjson.decode(stored), {}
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
  index.tokens = index.tokens + (tokens or 0)
  for field, bytes in pairs(strings) do redis.call('HSET', parcels_key(batch), field, bytes) end
  redis.call('HSET', parcels_key(batch), 'facets', cjson.encode(index))
end

-- Nil if a release that keeps no index has stored any of the batch; the counters then disagree.
local function sound_index(batch)
  local stored = redis.call('HGET', parcels_key(batch), 'facets')
  if not stored then return nil end
  local index, fields = cjson.decode(stored), read_hash(batch_key(batch))
  local left = tonumber(fields.total)
  for _, outcome in ipairs({'succeeded', 'failed'}) do
    local rows = (fields[outcome] or 0) + (fields['redo:' .. outcome] or 0)
    if rows ~= (index.rows['state:' .. outcome] or 0) then return nil end
    left = left - rows
  end
  local agrees = left == (index.rows['state:unfinished'] or 0) and index.tokens == tonumber(fields.completion_tokens or 0)
  return agrees and index or nil
end
