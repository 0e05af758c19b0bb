#!lua flags=allow-oom
-- Ask the routers which model a name means now, and look for the answer.
--
-- args: name, token, keep_ms
-- returns: the answer, or nil

local answer = redis.call('GET', identity_key(args.token))
if not answer and redis.call('HSETNX', QUESTIONS, args.token, args.name) == 1 then
  redis.call('PEXPIRE', QUESTIONS, args.keep_ms)
end
return answer
