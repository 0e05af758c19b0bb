#!lua flags=no-writes
-- args: batch
-- returns: JSON of its fields, with the URL of its storage; nil unless it is staged or published

local fields = read_hash(batch_key(args.batch))
fields.storage = storage_of(args.batch)
return fields.uploader and (fields.state == 'staged' or is_published(fields.state)) and cjson.encode(fields)
