#!lua flags=allow-oom
-- Refuse rows before they are read, if not even one could be queued, or these bytes stored.
--
-- args: owner, rows, bytes, and optionally memory
-- returns: the owner's max_pending_rows, or nil

return admission_error(args.owner, args.rows) or room_error(args.owner, args.bytes, args.memory or 0)
  or limits_of(args.owner).max_pending_rows
