-- Renews one proxy's lease on some KV pools, and gives every live proxy's demand on each.
--
-- KEYS: a hash for each pool.
-- ARGV: the proxy's id, the lease in seconds, and a JSON list with its demand on each pool.

local proxy, lease_seconds = ARGV[1], tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

local replies = {}
for i, demand in ipairs(cjson.decode(ARGV[3])) do
  local key, demands = KEYS[i], {}
  local own = {demand = demand, expires = now + lease_seconds}
  redis.call('HSET', key, 'proxy:' .. proxy, cjson.encode(own))
  redis.call('EXPIRE', key, math.ceil(lease_seconds))
  local fields = redis.call('HGETALL', key)
  for j = 1, #fields, 2 do
    local lease = cjson.decode(fields[j + 1])
    if lease.expires < now then
      redis.call('HDEL', key, fields[j])
    else
      demands[fields[j]:sub(7)] = lease.demand
    end
  end
  replies[i] = demands
end
return cjson.encode(replies)
