#!lua flags=no-writes
-- A page of ids, which sort by age.
--
-- args: kind ("files" or "batches"), count, newest_first, and optionally after, and owner (without
--       which they are everyone's batches)
local index = args.kind == 'files' and files_key(args.owner) or args.owner and owned_key(args.owner) or LISTED
local after = args.after and '(' .. args.after
if args.newest_first then return redis.call('ZRANGE', index, after or '+', '-', 'BYLEX', 'REV', 'LIMIT', 0, args.count) end
return redis.call('ZRANGE', index, after or '-', '+', 'BYLEX', 'LIMIT', 0, args.count)
