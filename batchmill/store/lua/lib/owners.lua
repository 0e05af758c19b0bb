-- Each owner's limits, and what counts against them.

local today = math.floor(now / 86400000)

local known_limits = {}

local function limits_of(owner)
  if not known_limits[owner] then
    local own, usual = unpack(redis.call('HMGET', LIMITS, owner, 'default'))
    known_limits[owner] = cjson.decode(own or usual or '{}')
  end
  return known_limits[owner]
end

local function weight_of(owner) return limits_of(owner).weight or 1 end

local function set_holding(kind, owner, id, amount)
  local holdings = holdings_key(kind, owner)
  local change = amount - (redis.call('HGET', holdings, id) or 0)
  if change == 0 then return end
  if amount > 0 then redis.call('HSET', holdings, id, amount) else redis.call('HDEL', holdings, id) end
  if redis.call('HINCRBY', holdings, '', change) <= 0 then redis.call('DEL', holdings) end
end

local function add_bytes(owner, id, bytes)
  set_holding('bytes', owner, id, math.max(0, (redis.call('HGET', holdings_key('bytes', owner), id) or 0) + bytes))
end

-- Each of the next four gives the error for a script to return, or nil.
local function quota_error(quota, owner, amount)
  local limit = limits_of(owner)[quota]
  if limit and amount > limit then
    return redis.error_reply(string.format('QUOTA %s %.0f %.0f', quota, amount, limit))
  end
end

local function holding_error(kind, owner, more)
  local quota = kind == 'rows' and 'max_pending_rows' or 'max_stored_bytes'
  if not limits_of(owner)[quota] then return nil end
  return quota_error(quota, owner, (redis.call('HGET', holdings_key(kind, owner), '') or 0) + more)
end

local function tokens_error(owner)
  if not limits_of(owner).tokens_per_day then return nil end
  return quota_error('tokens_per_day', owner, (redis.call('HGET', spent_key(today), owner) or 0) + 1)
end

-- For so many more rows. A direct answer is soon deleted, so the stored bytes do not stop it.
local function admission_error(owner, priority, rows)
  return (priority ~= DIRECT and quota_error('max_priority', owner, priority)) or tokens_error(owner)
    or holding_error('rows', owner, rows) or (priority ~= DIRECT and holding_error('bytes', owner, 0)) or nil
end

local function add_to_ledger(owner, model, spent)
  local is_served = redis.call('HEXISTS', SERVED, model) == 1 -- or each misspelt name would stay for ever
  local tokens = 0
  redis.call('ZADD', DAYS, today, today)
  for counter, count in pairs(spent) do
    if counter == 'succeeded' or counter == 'failed' or counter:find('_tokens$') then
      redis.call('HINCRBY', ledger_key(today), cjson.encode({owner, model, counter}), count)
    end
    if is_served and count > 0 and not counter:find('^fingerprint:') then
      redis.call('HINCRBY', TOTALS, cjson.encode({model, counter}), count)
    end
  end
  for _, counter in ipairs({'prompt_tokens', 'completion_tokens'}) do
    tokens = tokens + (spent[counter] or 0) - (spent['shared:' .. counter] or 0)
  end
  if tokens > 0 and redis.call('HINCRBY', spent_key(today), owner, tokens) == tokens then
    redis.call('PEXPIRE', spent_key(today), 2 * 86400000)
  end
end
