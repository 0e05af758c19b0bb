#!lua flags=allow-oom
-- args: tokens (of the questions that the payload answers), keep_ms
-- returns: some open questions, as a flat list of tokens and model names

for _, token in ipairs(args.tokens) do
  redis.call('SET', identity_key(token), ARGV[2], 'PX', args.keep_ms)
  redis.call('HDEL', QUESTIONS, token)
end
return redis.call('HRANDFIELD', QUESTIONS, 200, 'WITHVALUES')
