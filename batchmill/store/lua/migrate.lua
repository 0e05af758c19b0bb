#!lua flags=allow-oom
-- Take Redis from format 1 to format 2, a bounded part in each call. Any process can make the next
-- call. Meanwhile the format is 1.5, which the scripts of both releases refuse. Rows and results
-- are the same in both formats, so the storage is not touched.
--
-- args: migrating (true), count (about how many keys or members to go through)
-- returns: "done", "more", or "in use" while a service of format 1 is running
local PLACE = 'batchmill:migration'     -- hash: "scan" and "within", the cursors over keys and in one
local KEYS_LEFT = 'batchmill:migration:keys' -- list: the keys that the scan has found
if not stored_format or stored_format == 2 then return 'done' end
for _, members in ipairs(stored_format == 1 and {SERVICES, REPLICAS} or {}) do
  for _, text in ipairs(redis.call('HVALS', members)) do
    -- A replica that is loading or has failed holds no rows, and its entry outlasts it by minutes.
    local entry = cjson.decode(text)
    if entry.deadline > now and (members == SERVICES or cjson.decode(entry.about).state == 'ready') then
      return 'in use'
    end
  end
end
redis.call('SET', FORMAT, '1.5')

-- Results could be stored without a change to the index of facets. The counters then disagree.
local function is_sound(index, fields)
  local left = tonumber(fields.total or 0)
  for _, outcome in ipairs({'succeeded', 'failed'}) do
    local rows = (fields[outcome] or 0) + (fields['redo:' .. outcome] or 0)
    if rows ~= (index.rows['state:' .. outcome] or 0) then return false end
    left = left - rows
  end
  return left == (index.rows['state:unfinished'] or 0) and index.tokens == tonumber(fields.completion_tokens or 0)
end

-- Each of these takes the rest of a key's name, and a cursor within it. It returns the next, if any.
local steps = {}

function steps.batch(batch)
  local fields, index = read_hash(batch_key(batch)), index_of(batch)
  if fields.state == 'draft' then redis.call('HSET', batch_key(batch), 'state', 'staged') end
  if not is_published(fields.state) then return end
  redis.call('HSETNX', batch_key(batch), 'level', fields.priority) -- where it is queued; a claim then moves it
  if fields.labels then redis.call('HSET', parcels_key(batch), 'labels', fields.labels) end
  redis.call('HDEL', batch_key(batch), 'labels')
  if redis.call('ZSCORE', LISTED, batch) then list_batch(batch, fields.owner) end
  if index and not is_sound(index, fields) then redis.call('HDEL', parcels_key(batch), 'facets') end
  if fields.retry and not fields.retry_order then -- what it was to choose was not stored, so it only resumes
    redis.call('HSET', batch_key(batch), 'retry_order', '{}')
    redis.call('ZADD', RETRYING, now, batch)
  end
end

-- Not every retry noted where it listed a parcel again.
function steps.sealed(batch, cursor)
  local retries, noted = fields_of(batch, 'retries', 'noted_retries')
  if retries == noted then return end
  local parcels = redis.call('LRANGE', sealed_key(batch), cursor, cursor + args.count - 1)
  for i, parcel in ipairs(parcels) do
    redis.call('HSET', parcels_key(batch), parcel .. ':reopened', cursor + i - (is_sealed(batch, parcel) and 2 or 1))
  end
  return #parcels == args.count and cursor + args.count
end

-- Tickets had lists and keys of their own, and their reading options were in `table`.
function steps.ticket(batch)
  local ticket = read_hash(ticket_key(batch))
  if not ticket.owner then return end
  if ticket.key then
    redis.call('HSETNX', KEYED, length_prefixed(ticket.owner) .. ticket.key, batch)
    if redis.call('HGET', KEYED, length_prefixed(ticket.owner) .. ticket.key) ~= batch then
      redis.call('HDEL', ticket_key(batch), 'key')
    end
  end
  if ticket.state == 'accepted' and not is_published(state_of(batch)) then return drop_ticket(batch) end
  list_batch(batch, ticket.owner)
  local order = cjson.decode(ticket.order)
  if type(order.table) == 'table' and order.prompt == nil then
    order.table.name, order.table.prompt = order.table.filename, order.table.prompt or cjson.null
    -- The rest stays text, because cjson would round its numbers.
    redis.call('HSET', ticket_key(batch), 'order', ticket.order:sub(1, -2) .. ',' .. cjson.encode(order.table):sub(2))
  end
end

function steps.tickets(owner) redis.call('UNLINK', 'batchmill:tickets:' .. owner) end

-- These two could still name what had ended or been deleted.
function steps.owned(owner, cursor)
  local following, flat = unpack(redis.call('ZSCAN', owned_key(owner), cursor, 'COUNT', args.count))
  for i = 1, #flat, 2 do
    if not (is_published(state_of(flat[i])) or ticket_state(flat[i])) then redis.call('ZREM', owned_key(owner), flat[i]) end
  end
  return following ~= '0' and following
end

function steps.holdings(name, cursor)
  local kind, owner = name:match('^(%a+):(.*)')
  local following, flat = unpack(redis.call('HSCAN', holdings_key(kind, owner), cursor, 'COUNT', args.count))
  for i = 1, #flat, 2 do
    local state = state_of(flat[i]) or redis.call('HGET', file_key(flat[i]), 'state')
    if flat[i] ~= '' and (not state or (kind == 'rows' and state ~= 'running')) then set_holding(kind, owner, flat[i], 0) end
  end
  return following ~= '0' and following
end

for _ = 1, args.count do
  local key = redis.call('LINDEX', KEYS_LEFT, 0)
  if not key then break end
  local kind, name = key:match('^batchmill:(%a+):(.*)')
  local within = steps[kind] and steps[kind](name, redis.call('HGET', PLACE, 'within') or '0')
  if within then
    redis.call('HSET', PLACE, 'within', within)
    return 'more'
  end
  redis.call('HDEL', PLACE, 'within')
  redis.call('LPOP', KEYS_LEFT)
end
if redis.call('EXISTS', KEYS_LEFT) == 1 then return 'more' end

local scan = redis.call('HGET', PLACE, 'scan')
if scan ~= '0' then
  local following, keys = unpack(redis.call('SCAN', scan or '0', 'MATCH', 'batchmill:*', 'COUNT', args.count))
  for _, key in ipairs(keys) do redis.call('RPUSH', KEYS_LEFT, key) end
  redis.call('HSET', PLACE, 'scan', following)
  return 'more'
end
redis.call('UNLINK', PLACE, 'batchmill:indexed', 'batchmill:ticket-keys')
redis.call('SET', FORMAT, 2)
return 'done'
