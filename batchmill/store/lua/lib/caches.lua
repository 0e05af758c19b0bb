-- Making a cache, and keeping track of the batches that fill it.

local function cache_named(owner, name) return redis.call('HGET', CACHE_NAMES, length_prefixed(owner) .. name) end

local function is_live_cache(cache) return redis.call('ZSCORE', CACHES, cache) end

-- Returns its id, which is `new` if it did not exist.
local function use_cache(owner, name, new)
  local cache = cache_named(owner, name) or new
  if cache == new and not is_live_cache(new) then
    redis.call('HSET', CACHE_NAMES, length_prefixed(owner) .. name, cache)
    redis.call('HSET', cache_key(cache), 'owner', owner, 'name', name, 'created', now)
    redis.call('ZADD', CACHES, 0, cache)
    redis.call('ZADD', caches_key(owner), 0, cache)
    add_stored(owner, cache, #name, KEYS_MEMORY + 2 * #name)
  end
  redis.call('ZADD', CACHE_AGES, now, cache)
  return cache
end

local function holds_cache(cache, token)
  return is_live_cache(cache) and redis.call('HGET', cache_key(cache), 'writer') == token
end

local function start_filling(batch)
  local cache = fields_of(batch, 'cache_id')
  if not (cache and is_live_cache(cache)) then return end
  redis.call('SADD', filling_key(cache), batch)
  redis.call('ZADD', UNCOLLECTED, now, batch)
end

local function stop_filling(batch)
  local cache = fields_of(batch, 'cache_id')
  if cache then redis.call('SREM', filling_key(cache), batch) end
  redis.call('ZREM', UNCOLLECTED, batch)
end

-- The id of the cache that may lack some of a batch's answers.
local function cache_to_fill(batch)
  local cache = redis.call('ZSCORE', UNCOLLECTED, batch) and fields_of(batch, 'cache_id')
  return cache and is_live_cache(cache) and cache
end

-- Whether a cache or a segment that was found to be due has been used since.
local function is_spared(ages, id, unused_since)
  return unused_since and tonumber(redis.call('ZSCORE', ages, id) or 0) > unused_since
end
