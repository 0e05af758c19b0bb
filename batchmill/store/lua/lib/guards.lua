-- Every script starts here. Scripts do not roll back, so each refuses before its first write. A
-- reply can be lost, so each is safe to run twice.

-- The rest of ARGV is payloads, which stay opaque because cjson would round their numbers.
local args = cjson.decode(ARGV[1])

local stored_format = tonumber(redis.call('GET', FORMAT))
if stored_format and stored_format > args.format then
  return redis.error_reply('NEWER_FORMAT ' .. stored_format)
elseif stored_format and stored_format < args.format and not args.migrating then
  return redis.error_reply('OLDER_FORMAT')
end

-- A validator passes its token to every script, so one that was replaced can change nothing.
if args.fence and redis.call('HGET', ticket_key(args.fence[1]), 'token') ~= args.fence[2] then
  return redis.error_reply('FENCED the batch was cancelled, or another process took it over')
end
