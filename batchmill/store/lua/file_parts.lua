#!lua flags=no-writes
-- args: file, owner
-- returns: {what was declared, its state, when it was opened, the bytes received, now, its parts as
--          a flat hash}; nil unless it is the owner's, and is or was uploaded in parts

local fields = read_hash(file_key(args.file))
if not fields.declared or fields.uploader ~= args.owner or fields.state == 'deleting' then return nil end
local received = redis.call('HGET', holdings_key('bytes', args.owner), args.file) or 0
return {fields.declared, fields.state, fields.opened, received, now, redis.call('HGETALL', parts_key(args.file))}
