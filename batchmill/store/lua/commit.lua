#!lua flags=allow-oom
-- Store results and count them. A row's first result under the current lease wins. If any result
-- is stale or repeated, nothing changes, and the caller sends the others again.
--
-- args: model (for the ledger), batches (a list of {batch, counts, spent, computed, bytes, facets,
--       parcels}: what its results add to its counters, to the ledger, to its owner's work, to what
--       is stored and to its facets, and a list of [parcel as text, token, slots in rising order,
--       the note of their facets]; it may also have speed, as JSON), and optionally full_load (the replica's; with it, the router is
--       woken only once it holds no more seats than that)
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

local UNDONE = ('0'):byte()

local stale, place = {}, 0
for _, its in ipairs(args.batches) do
  local state, retry = fields_of(its.batch, 'state', 'retry')
  for _, group in ipairs(its.parcels) do
    local work = redis.call('HMGET', work_key(its.batch, group[1]), 'token', 'done', 'name', 'replica', 'bytes')
    local holds, done, last = work[1] == group[2] and state == 'running' and not retry, work[2], -1
    for _, slot in ipairs(group[3]) do
      if not (holds and slot > last and done:byte(slot + 1) == UNDONE) then stale[#stale + 1] = place end
      place, last = place + 1, slot
    end
    group[2] = work
  end
end
if #stale > 0 then return stale end

local function with_done(done, slots)
  local pieces, from = {}, 1
  for i, slot in ipairs(slots) do pieces[i], from = done:sub(from, slot), slot + 2 end
  pieces[#pieces + 1] = done:sub(from)
  return table.concat(pieces, '1')
end

local replica, was_direct
local first = 2 -- in ARGV
for _, its in ipairs(args.batches) do
  local batch, by_name, memory, held, index = its.batch, {}, 0, {}, index_of(its.batch)
  local owner, priority, total, paused, uploader, open =
    fields_of(batch, 'owner', 'priority', 'total', 'paused', 'uploader', 'open')
  local is_direct = tonumber(priority) == DIRECT
  local is_counted = uploader and not is_direct
  for _, group in ipairs(its.parcels) do
    local parcel, work, slots, note = unpack(group)
    local _, done, name, holder, bytes = unpack(work)
    local last, before = first + #slots - 1, memory
    for at = first, last do memory = memory + #ARGV[at] end
    if index then memory = memory + #note end
    redis.call('RPUSH', committed_key(batch, parcel), unpack(ARGV, first, last))
    first, replica, done = last + 1, holder, with_done(done, slots)
    redis.call('HSET', work_key(batch, parcel), 'done', done, 'bytes', is_counted and (bytes or 0) + memory - before or 0)
    if index then note_facets(batch, index, parcel, note) end
    by_name[name] = (by_name[name] or 0) + #slots
    local rows = held[holder] or {}
    held[holder], rows[#rows + 1], rows[#rows + 2] = rows, batch .. ':' .. parcel, count_undone(done)
  end
  for holder, rows in pairs(held) do redis.call('HSET', held_key(holder), unpack(rows)) end
  local kept, replaced = fields_of(batch, 'completion_tokens', 'replaced:completion_tokens')
  for counter, count in pairs(its.counts) do
    if count ~= 0 then redis.call('HINCRBY', batch_key(batch), counter, count) end
  end
  if its.speed then redis.call('HSET', batch_key(batch), 'speed', its.speed) end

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
  if index then count_facets(batch, index, its.facets) end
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
