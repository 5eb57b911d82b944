-- Takes, renews or gives up the lease on deciding, and tells who holds it.
--
-- ARGV: the key, the proxy's id, and the lease in milliseconds, or 0 if it does not want it.

local key, proxy, lease_ms = ARGV[1], ARGV[2], tonumber(ARGV[3])
local holder = redis.call('GET', key)
-- A lease that lasts longer than any is given for was written before the store's clock went back.
if holder and holder ~= proxy and redis.call('PTTL', key) <= 60000 then return holder end
if lease_ms == 0 then
  redis.call('DEL', key)
  return ''
end
redis.call('SET', key, proxy, 'PX', lease_ms)
return proxy
