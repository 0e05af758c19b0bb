#!lua flags=allow-oom
-- Leave an autoscaler's word on each of its models for a while, and read those of any services.
--
-- args: services, and to leave one: service, keep_ms
-- payload: its notes, as JSON
-- returns: the notes of each of the services, or "{}"

if args.service then redis.call('SET', scaling_key(args.service), ARGV[2], 'PX', args.keep_ms) end
local notes = {}
for i, service in ipairs(args.services) do notes[i] = redis.call('GET', scaling_key(service)) or '{}' end
return notes
