-- Each owner's limits, and what counts against them.

local today = math.floor(now / 86400000)

local known_limits = {}

-- A quota that is null in the config is no limit.
local function limits_of(owner)
  if not known_limits[owner] then
    local own, usual = unpack(redis.call('HMGET', LIMITS, owner, 'default'))
    local limits = cjson.decode(redis.call('GET', ROOM) or '{}')
    limits.max_priority = 0
    for quota, limit in pairs(cjson.decode(own or usual or '{}')) do limits[quota] = limit ~= cjson.null and limit or nil end
    known_limits[owner] = limits
  end
  return known_limits[owner]
end

local function weight_of(owner) return limits_of(owner).weight or 1 end

local function change_holding(holdings, id, had, amount)
  if amount == had then return end
  if amount > 0 then redis.call('HSET', holdings, id, amount) else redis.call('HDEL', holdings, id) end
  if redis.call('HINCRBY', holdings, '', amount - had) <= 0 then redis.call('DEL', holdings) end
end

local function set_holding(kind, owner, id, amount)
  local holdings = holdings_key(kind, owner)
  change_holding(holdings, id, tonumber(redis.call('HGET', holdings, id) or 0), amount)
end

local function add_holding(kind, owner, id, more)
  if more == 0 then return end
  local holdings = holdings_key(kind, owner)
  local had = tonumber(redis.call('HGET', holdings, id) or 0)
  change_holding(holdings, id, had, math.max(0, had + more))
end

-- What the keys of one batch, ticket or file take in Redis, besides their payloads.
local KEYS_MEMORY = 2048

local function add_stored(owner, id, bytes, memory)
  add_holding('bytes', owner, id, bytes)
  add_holding('memory', owner, id, memory)
end

local function drop_holdings(owner, id)
  for _, kind in ipairs({'rows', 'bytes', 'memory'}) do set_holding(kind, owner, id, 0) end
end

-- Each of the next five gives the error for a script to return, or nil.
local function quota_error(quota, amount, limit)
  return amount > limit and redis.error_reply(string.format('QUOTA %s %.0f %.0f', quota, amount, limit)) or nil
end

local function holding_error(kind, owner, more, slack)
  local quota = ({rows = 'max_pending_rows', bytes = 'max_stored_bytes', memory = 'max_redis_bytes'})[kind]
  local limit = limits_of(owner)[quota]
  return limit and quota_error(quota, (redis.call('HGET', holdings_key(kind, owner), '') or 0) + more, limit * (slack or 1))
end

local function room_error(owner, bytes, memory, slack)
  return holding_error('bytes', owner, bytes, slack) or holding_error('memory', owner, memory, slack)
end

local function tokens_error(owner)
  local limit = limits_of(owner).tokens_per_day
  return limit and quota_error('tokens_per_day', (redis.call('HGET', spent_key(today), owner) or 0) + 1, limit)
end

-- For so many more rows. A direct answer is soon deleted, so what is stored does not stop it.
local function admission_error(owner, rows, is_direct)
  return tokens_error(owner) or holding_error('rows', owner, rows) or (not is_direct and room_error(owner, 0, 0)) or nil
end

-- Rows that were accepted, and their answers, may take an owner so far beyond its room.
local ANSWERS_SLACK = 1.5

-- "tokens" or "room", if the owner's rows have to wait.
local function shortage_of(owner, is_direct)
  return tokens_error(owner) and 'tokens' or not is_direct and room_error(owner, 0, 0, ANSWERS_SLACK) and 'room' or nil
end

local IN_LEDGER = {succeeded = true, failed = true, gpu_us = true, cost_micro = true}

-- The totals are of what replicas did, and would keep each misspelt name for ever.
local function add_to_ledger(owner, model, spent, is_reused)
  local is_served = not is_reused and redis.call('HEXISTS', SERVED, model) == 1
  local tokens = 0
  redis.call('ZADD', DAYS, today, today)
  for counter, count in pairs(spent) do
    if count ~= 0 and (IN_LEDGER[counter] or counter:find('_tokens$')) then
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
