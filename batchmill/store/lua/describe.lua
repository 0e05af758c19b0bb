#!lua flags=allow-oom
-- args: batches, and tickets (true to stand in for a batch that is being validated, or never came)
-- returns: JSON of {now, batches}, with each published batch's fields under its id

local batches = {}
for _, batch in ipairs(args.batches) do
  enforce_deadline(batch)
  local fields = read_hash(batch_key(batch))
  if is_published(fields.state) then
    batches[batch] = fields
  elseif args.tickets then
    local ticket = read_hash(ticket_key(batch))
    if ticket.state and ticket.state ~= 'accepted' and ticket.state ~= 'retired' then
      batches[batch] = {state = ticket.state, owner = ticket.owner, priority = '0', labels = '{}',
        created = ticket.created, finished = ticket.ended, errors = ticket.errors or '[]'}
    end
  end
end
return cjson.encode({now = now, batches = batches})
