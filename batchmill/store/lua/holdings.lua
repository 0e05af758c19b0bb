#!lua flags=no-writes
-- args: owners
-- returns: {its stored bytes, its rows without a result} for each owner

local found = {}
for i, owner in ipairs(args.owners) do
  found[i] = {}
  for j, kind in ipairs({'bytes', 'rows'}) do
    found[i][j] = tonumber(redis.call('HGET', holdings_key(kind, owner), '') or 0)
  end
end
return found
