#!lua flags=allow-oom
-- args: batches
-- returns: JSON of {now, found}, with {fields, deadline, ticket} under each id that exists. It has
--          fields once it is published, and a ticket if it was made from an uploaded file.
local found = {}
for _, batch in ipairs(args.batches) do
  enforce_deadline(batch)
  local fields, ticket = read_hash(batch_key(batch)), read_hash(ticket_key(batch))
  if is_published(fields.state) or ticket.state then
    found[batch] = {
      fields = is_published(fields.state) and fields or nil,
      deadline = redis.call('ZSCORE', DEADLINES, batch) or nil,
      ticket = ticket.state and ticket,
    }
  end
end
return cjson.encode({now = now, found = found})
