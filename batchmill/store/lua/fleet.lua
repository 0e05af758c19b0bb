#!lua flags=allow-oom
-- Every part polls this. It is not marked no-writes, so that a demoted primary refuses it.
--
-- returns: {the live services' JSON, the live replicas' JSON,
--           a list of {model name, rows without a result, 1 if it has ever been served, the top
--           level at which rows wait for it}}

local function alive(members)
  local found = {}
  for _, text in ipairs(redis.call('HVALS', members)) do
    local entry = cjson.decode(text)
    if entry.deadline > now then found[#found + 1] = entry.about end
  end
  return found
end

local backlog = {}
for name, rows in pairs(read_hash(BACKLOG)) do
  backlog[#backlog + 1] = {name, tonumber(rows), redis.call('HEXISTS', SERVED, name), top_level(name) or -DIRECT}
end
return {alive(SERVICES), alive(REPLICAS), backlog}
