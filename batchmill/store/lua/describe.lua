#!lua flags=allow-oom
-- It stops early once the reply is large.
--
-- args: batches
-- returns: JSON of {now, passed (how many it got through), found}, with {fields, deadline, ticket}
--          under each id that exists. It has fields once it is published, and a ticket if it was
--          made from an uploaded file.
local MAX_BYTES = 4 * 2 ^ 20

local found, passed, bytes = {}, 0, 0
for _, batch in ipairs(args.batches) do
  if bytes >= MAX_BYTES then break end
  enforce_deadline(batch)
  local fields, ticket = read_hash(batch_key(batch)), read_hash(ticket_key(batch))
  passed, bytes = passed + 1, bytes + #(ticket.order or '') + #(ticket.errors or '') + #(fields.retry_order or '')
  for name in pairs(fields.state == 'running' and rows_left(fields) or {}) do
    local turns = turns_key(name, fields.level, fields.owner)
    if redis.call('ZSCORE', turns, batch) then
      fields.is_queued = true
      fields.is_behind_own = fields.is_behind_own or next_priority(turns) > tonumber(fields.priority)
    end
  end
  if is_published(fields.state) or ticket.state then
    found[batch] = {
      fields = is_published(fields.state) and fields or nil,
      deadline = redis.call('ZSCORE', DEADLINES, batch) or nil,
      ticket = ticket.state and ticket,
    }
  end
end
return cjson.encode({now = now, passed = passed, found = found})
