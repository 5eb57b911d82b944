-- Brings some tenants' shared state up to date for one proxy, and decides its claims.
--
-- KEYS: a hash for each tenant.
-- ARGV: the proxy's id, the lease in seconds, and a JSON list with a report for each key.
-- A limit of 0 means none. Time is the store's own, so the proxies' clocks need not agree.

local proxy, lease_seconds = ARGV[1], tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local own_field = 'proxy:' .. proxy
-- A waiting claim is asked again many times a second. One that is not has left.
local WAITING_SECONDS = 0.5

local function level(stored, elapsed, bucket, restore)
  if not stored then return bucket.used end
  local used = math.max(0, stored - elapsed * bucket.per_minute / 60)
  if restore then return math.max(used, bucket.used) end
  return math.max(0, used + bucket.change)
end

local function overdraws(used, amount, limit)
  return limit > 0 and amount > 0 and used + math.min(amount, limit) > limit + 1e-6
end

local function update(key, report)
  local state, own, waiting, held_elsewhere = {}, {}, {}, 0
  local fields = redis.call('HGETALL', key)
  for i = 1, #fields, 2 do
    local name = fields[i]
    if name:sub(1, 6) ~= 'proxy:' then
      state[name] = tonumber(fields[i + 1])
    else
      local lease = cjson.decode(fields[i + 1])
      if lease.waiting and lease.waiting.expires < now then lease.waiting = nil end
      if name == own_field then
        own = lease
      elseif lease.expires < now then
        redis.call('HDEL', key, name)
      else
        held_elsewhere = held_elsewhere + lease.sequences
        waiting[#waiting + 1] = lease.waiting
      end
    end
  end

  local elapsed = math.max(0, now - (state.at or now))
  local requests = level(state.requests, elapsed, report.requests, report.restore)
  local tokens = level(state.tokens, elapsed, report.tokens, report.restore)
  local request_limit, token_limit = report.requests.per_minute, report.tokens.per_minute
  -- The proxy states what it holds, so a lost message or an emptied store leaks nothing.
  own.sequences = report.sequences

  local shortages = {}
  if #report.claims > 0 then own.waiting = nil end
  for i, claim in ipairs(report.claims) do
    -- Older claims that wait at other proxies go first, or a busy proxy would starve the rest.
    local since = now - claim.waited
    local ahead = {requests = 0, tokens = 0, sequences = held_elsewhere}
    for _, other in ipairs(waiting) do
      if other.since < since then
        ahead.requests = ahead.requests + 1
        ahead.tokens = ahead.tokens + other.tokens
        ahead.sequences = ahead.sequences + other.sequences
      end
    end

    local shortage = false
    if overdraws(requests + ahead.requests, 1, request_limit) then
      shortage = 'requests'
    elseif overdraws(tokens + ahead.tokens, claim.tokens, token_limit) then
      shortage = 'tokens'
    elseif overdraws(own.sequences + ahead.sequences, claim.sequences, report.max_concurrent) then
      shortage = 'sequences'
    else
      if request_limit > 0 then requests = requests + 1 end
      if token_limit > 0 then tokens = tokens + claim.tokens end
      own.sequences = own.sequences + claim.sequences
    end
    if not own.waiting and (shortage == 'sequences' or shortage and claim.waits_for_quota) then
      own.waiting = {
        since = since, expires = now + WAITING_SECONDS,
        tokens = claim.tokens, sequences = claim.sequences,
      }
    end
    shortages[i] = shortage
  end

  redis.call('HSET', key, 'at', now, 'requests', requests, 'tokens', tokens)
  if own.sequences > 0 or own.waiting then
    own.expires = now + lease_seconds
    redis.call('HSET', key, own_field, cjson.encode(own))
  else
    redis.call('HDEL', key, own_field)
  end
  -- The key outlives its debts, and an idle tenant leaves nothing behind.
  local minutes = 2
  if request_limit > 0 then minutes = minutes + requests / request_limit end
  if token_limit > 0 then minutes = minutes + tokens / token_limit end
  redis.call('EXPIRE', key, math.min(math.ceil(minutes * 60), 1e9))
  return {requests = requests, tokens = tokens, shortages = shortages}
end

local replies = {}
for i, report in ipairs(cjson.decode(ARGV[3])) do replies[i] = update(KEYS[i], report) end
return cjson.encode(replies)
