#!lua flags=allow-oom
-- Store results and count them. A row's first result under the current lease wins. If any result
-- is stale or repeated, nothing changes, and the caller sends the others again.
--
-- args: model (for the ledger), batches (a list of {batch, counts, spent, computed, bytes,
--       parcels}: what its results add to its counters, to the ledger, to its owner's work and to
--       what is stored, and a list of {parcel, token, slots, facets}), and optionally full_load
--       (the replica's; with it, the router is woken only once it holds no more seats than that)
-- payloads: the records, in the order of the slots
-- returns: the places, from 0, of the payloads that are stale or repeated

local RATE_WINDOW_MS = 30000
local FIRST_STEP_MS, MAX_MARKS = 4000, 120

-- Two marks of progress, a window apart, let a reader work out the recent rate.
local function mark_progress(batch, done)
  local started, settled, at, rows = fields_of(batch, 'started', 'settled', 'mark_at', 'mark_rows')
  if not started or now - (at or started) < RATE_WINDOW_MS then return end
  redis.call('HSET', batch_key(batch), 'window_at', at or started, 'window_rows', rows or settled,
    'mark_at', now, 'mark_rows', done)
end

-- Marks for a plot of the latest run. When there are too many, every other one goes.
local function extend_history(batch, done, tokens_before)
  local started, settled, kept, replaced =
    fields_of(batch, 'started', 'settled', 'completion_tokens', 'replaced:completion_tokens')
  local due, of_run = (redis.call('HGET', parcels_key(batch), 'history:due') or ''):match('(%d+):(%d+)')
  if not started or (of_run == started and now < tonumber(due)) then return end
  local history = {step = FIRST_STEP_MS, marks = {{tonumber(started), tonumber(settled), tokens_before}}}
  if of_run == started then history = cjson.decode(redis.call('HGET', parcels_key(batch), 'history')) end
  local marks = history.marks
  if now >= marks[#marks][1] + history.step then marks[#marks + 1] = {now, done, (kept or 0) + (replaced or 0)} end
  if #marks > MAX_MARKS then
    history = {step = history.step * 2, marks = {}}
    for i = 1, #marks, 2 do history.marks[#history.marks + 1] = marks[i] end
  end
  due = string.format('%.0f:%s', marks[#marks][1] + history.step, started)
  redis.call('HSET', parcels_key(batch), 'history', cjson.encode(history), 'history:due', due)
end

local stale, place = {}, 0
for _, its in ipairs(args.batches) do
  local state, retry = fields_of(its.batch, 'state', 'retry')
  for _, group in ipairs(its.parcels) do
    local token, done, name, replica =
      unpack(redis.call('HMGET', work_key(its.batch, group.parcel), 'token', 'done', 'name', 'replica'))
    local holds = token == group.token and state == 'running' and not retry
    group.first = place + 2
    for _, slot in ipairs(group.slots) do
      if holds and done:sub(slot + 1, slot + 1) == '0' then
        done = done:sub(1, slot) .. '1' .. done:sub(slot + 2)
      else
        stale[#stale + 1] = place
      end
      place = place + 1
    end
    group.done, group.name, group.replica = done, name, replica
  end
end
if #stale > 0 then return stale end

local replica, was_direct
for _, its in ipairs(args.batches) do
  local batch, by_name, memory = its.batch, {}, 0
  local owner, priority, total, paused, uploader, open =
    fields_of(batch, 'owner', 'priority', 'total', 'paused', 'uploader', 'open')
  local is_direct = tonumber(priority) == DIRECT
  local is_counted = uploader and not is_direct
  for _, group in ipairs(its.parcels) do
    local before = memory
    replica = group.replica
    for at = group.first, group.first + #group.slots - 1 do memory = memory + #ARGV[at] end
    if is_counted then redis.call('HINCRBY', work_key(batch, group.parcel), 'bytes', memory - before) end
    by_name[group.name] = (by_name[group.name] or 0) + #group.slots
    redis.call('RPUSH', committed_key(batch, group.parcel), unpack(ARGV, group.first, group.first + #group.slots - 1))
    redis.call('HSET', work_key(batch, group.parcel), 'done', group.done)
    redis.call('HSET', held_key(replica), batch .. ':' .. group.parcel, count_undone(group.done))
  end
  local kept, replaced = fields_of(batch, 'completion_tokens', 'replaced:completion_tokens')
  for counter, count in pairs(its.counts) do redis.call('HINCRBY', batch_key(batch), counter, count) end

  was_direct = was_direct or is_direct
  for name, rows in pairs(by_name) do
    if redis.call('HINCRBY', batch_key(batch), 'left:' .. name, -rows) == 0 then
      redis.call('ZREM', waiting_key(name), batch)
    end
    if not paused then add_backlog(name, -rows) end
  end
  add_to_ledger(owner, args.model, its.spent)
  if redis.call('HEXISTS', shares_key(args.model), owner) == 1 then
    redis.call('HINCRBYFLOAT', shares_key(args.model), owner, its.computed / weight_of(owner))
  end
  if is_counted then add_stored(owner, batch, its.bytes, memory) end
  local rows = rows_done(batch)
  mark_progress(batch, rows)
  index_facets(batch, its.parcels)
  if not is_direct then extend_history(batch, rows, (kept or 0) + (replaced or 0)) end
  set_holding('rows', owner, batch, total - rows)
  if rows == tonumber(total) and not open then
    finish(batch, 'completed')
  elseif not paused and shortage_of(owner, is_direct) then
    set_aside(batch, shortage_of(owner, is_direct))
  end
end
if was_direct or not args.full_load or select(2, held_by(replica)) <= args.full_load then wake_routers(replica) end
return stale
