-- Renews one proxy's lease on some KV pools, and gives every live proxy's demand on each.
--
-- ARGV: the proxy's id, the lease in seconds, a JSON list of its demands, and each pool's hash.

local proxy, lease_seconds = ARGV[1], tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
-- No lease is this long, so one that seems to be was written before the clock went back.
local LONGEST_LEASE_SECONDS = 60

local function has_lapsed(lease)
  return lease.expires < now or lease.expires > now + LONGEST_LEASE_SECONDS
end

local replies = {}
for i, demand in ipairs(cjson.decode(ARGV[3])) do
  local key, demands = ARGV[3 + i], {}
  local own = {demand = demand, expires = now + lease_seconds}
  redis.call('HSET', key, 'proxy:' .. proxy, cjson.encode(own))
  redis.call('EXPIRE', key, math.ceil(lease_seconds))
  local fields = redis.call('HGETALL', key)
  for j = 1, #fields, 2 do
    local lease = cjson.decode(fields[j + 1])
    if has_lapsed(lease) then
      redis.call('HDEL', key, fields[j])
    else
      demands[fields[j]:sub(7)] = lease.demand
    end
  end
  replies[i] = demands
end
return cjson.encode(replies)
