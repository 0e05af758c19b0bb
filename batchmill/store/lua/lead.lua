#!lua flags=allow-oom
-- Make a router its service's leader for a while longer, unless another is; with lead_ms 0, end that.
--
-- args: service, router, lead_ms
-- returns: 1 if it leads

local key = leader_key(args.service)
if (redis.call('GET', key) or args.router) ~= args.router then return 0 end
if args.lead_ms == 0 then
  redis.call('DEL', key)
  return 0
end
redis.call('SET', key, args.router, 'PX', args.lead_ms)
return 1
