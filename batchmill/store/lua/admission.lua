#!lua flags=allow-oom
-- Refuse rows before they are read, if not even one could be queued, or these bytes stored.
--
-- args: owner, rows, bytes
-- returns: the owner's max_pending_rows, or nil

return admission_error(args.owner, args.rows) or holding_error('bytes', args.owner, args.bytes)
  or limits_of(args.owner).max_pending_rows
