#!lua flags=no-writes
-- args: batch
-- returns: {state, whose it is, its options or "", parcels, rows, its storage, digest or "", its
--          groups of ids}; nil if there is no such staged batch or batch

local fields = read_hash(batch_key(args.batch))
if not fields.uploader or not (fields.options or is_published(fields.state)) or fields.state == 'deleting' then
  return nil
end
return {fields.state, fields.uploader, fields.options or '', tonumber(fields.parcels or 0),
  tonumber(fields.total or 0), storage_of(args.batch), fields.digest or '', tonumber(fields.id_groups or 0)}
