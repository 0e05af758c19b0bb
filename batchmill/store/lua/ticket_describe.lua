#!lua flags=allow-oom
-- args: batches, and owner unless they may be anyone's
-- returns: JSON of {now, found}, with {ticket, batch, deadline} under each id that is the owner's;
--          any of the three can be absent

local found = {}
for _, batch in ipairs(args.batches) do
  enforce_deadline(batch)
  local ticket, fields = read_hash(ticket_key(batch)), read_hash(batch_key(batch))
  local published = is_published(fields.state)
  local owner = published and fields.owner or ticket.owner
  if ticket.state == 'accepted' and not published then
    drop_ticket(batch) -- a client that knows nothing of tickets has deleted the batch
  elseif owner and owner == (args.owner or owner) then
    found[batch] = {
      ticket = ticket.owner and ticket,
      batch = published and fields or nil,
      deadline = redis.call('ZSCORE', DEADLINES, batch) or nil,
    }
  end
end
return cjson.encode({now = now, found = found})
