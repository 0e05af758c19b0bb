#!lua flags=no-writes
-- returns: the URL of the storage for new batches, or nil if they stay in Redis

return redis.call('HGET', STORAGES, redis.call('GET', STORAGE) or '')
