#!lua flags=allow-oom
-- Refuse a batch before its rows are read, if not even one could be queued.
--
-- args: owner, priority

return admission_error(args.owner, args.priority, 1)
