#!lua flags=allow-oom
-- Hand leases back. After an engine's crash the attempt counts; otherwise it costs nothing.
--
-- args: leases (a list of {batch, parcel, token}), crashed

for i = #args.leases, 1, -1 do -- last first, so that they come out in their old order
  local lease = args.leases[i]
  if holds(lease) then
    local work = key.work(lease.batch, lease.parcel)
    if args.crashed then
      redis.call('HINCRBY', work, 'crashes', 1)
    else
      redis.call('HINCRBY', work, 'attempts', -1)
    end
    requeue(lease.batch, lease.parcel)
  end
end
wake_routers()
