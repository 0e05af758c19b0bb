#!lua flags=allow-oom
-- Say that a service or a replica is alive for a while longer; with alive_ms 0, that it has gone.
--
-- args: id, alive_ms, and for a service its model names
-- payload: what it says about itself, as JSON

redis.call('SET', FORMAT, args.format, 'NX')
keep_alive(args.names and SERVICES or REPLICAS, args.id, ARGV[2], args.alive_ms)
for _, name in ipairs(args.names or {}) do redis.call('HSETNX', SERVED, name, 0) end
