#!lua flags=no-writes
-- args: batch
-- returns: {JSON of facet -> rows, or "" without an index; whether some facets were left out;
--          JSON of the marks of its throughput, or ""}

local index = index_of(args.batch)
local history = redis.call('HGET', parcels_key(args.batch), 'history')
return {index and cjson.encode(index.rows) or '', index and index.size >= MAX_FACETS and 1 or 0, history or ''}
