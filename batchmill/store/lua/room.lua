#!lua flags=allow-oom
-- Say how many more conversations a replica would take, and learn which of its own are over. If that
-- reply is lost, they only keep their room until they have been idle for long.
--
-- args: replica, room (an owner -> conversations)
-- returns: a list of "batch:number,number"

local KEEP_MS, MAX_ENDS = 5000, 200

local key, has_gained = room_key(args.replica), false
local before = read_hash(key)
redis.call('DEL', key)
for owner, rows in pairs(args.room) do
  redis.call('HSET', key, owner, rows)
  has_gained = has_gained or (rows > 0 and tonumber(before[owner] or 1) <= 0)
end
redis.call('PEXPIRE', key, KEEP_MS)
if has_gained then wake_routers(args.replica) end
return redis.call('LPOP', ends_key(args.replica), MAX_ENDS) or {}
