-- Adds one proxy's batch of usage, once, and tells it the totals and what the others hold.
--
-- ARGV: the report, as JSON. Its `keys` are the hashes of meters and of the deployment, then those
-- that it names by their place in that list, in which each value is a JSON list of counts.
-- None of them expires, since a jump of the store's clock would delete it.

local report = cjson.decode(ARGV[1])
local keys = report.keys
local meters_key, deployment_key = keys[1], keys[2]
local time = redis.call('TIME')
local now = tonumber(time[1])
local HOLD_SECONDS = 10  -- a proxy reports every second, so one that is silent has died
local DAY_SECONDS = 86400
local own_field = 'proxy:' .. report.proxy

-- A script that fails is not undone, so a key that is out of reach must fail it before any change.
for _, key in ipairs(keys) do redis.call('PERSIST', key) end

local function read(place, field)
  local text = redis.call('HGET', keys[place], field)
  return text and cjson.decode(text) or {}
end

local function add(place, field, amounts)
  local counts = read(place, field)
  for i, amount in ipairs(amounts) do counts[i] = (counts[i] or 0) + amount end
  redis.call('HSET', keys[place], field, cjson.encode(counts))
end

local secret = redis.call('HGET', deployment_key, 'secret')
local calendar = redis.call('HGET', deployment_key, 'calendar')

local last_batch, held = 0, {}
local meters = redis.call('HGETALL', meters_key)
for i = 1, #meters, 2 do
  local meter = cjson.decode(meters[i + 1])
  local silent_seconds = math.abs(now - meter.at)  -- the clock may have gone back
  if meters[i] == own_field then
    last_batch = meter.batch
  elseif silent_seconds <= HOLD_SECONDS then
    for account, tokens in pairs(meter.held) do held[account] = (held[account] or 0) + tokens end
  elseif silent_seconds > DAY_SECONDS then
    redis.call('HDEL', meters_key, meters[i])
  end
end
-- This is the first write that needs room, so a full store refuses before anything is added.
redis.call('HSET', meters_key, own_field, cjson.encode({at = now, batch = report.batch, held = report.held}))

if not secret then
  secret = report.secret
  redis.call('HSET', deployment_key, 'secret', secret)
end

-- How many corrections of the calendar this proxy is ahead of the store by.
local lead = report.num_corrections - (calendar and cjson.decode(calendar).num_corrections or 0)
if lead >= 0 and report.calendar then
  redis.call('HSET', deployment_key, 'calendar', report.calendar)
end

if lead > 0 then
  for _, move in ipairs(report.moves) do
    local fields = redis.call('HGETALL', keys[move[1]])
    for i = 1, #fields, 2 do
      redis.call('HDEL', keys[move[1]], fields[i])
      add(move[2], fields[i], cjson.decode(fields[i + 1]))
    end
  end
end

local restored = false
-- A proxy that is behind knows totals that have been moved, not lost.
for _, entry in ipairs(lead >= 0 and report.known or {}) do
  if (read(entry[1], entry[2])[1] or 0) < entry[3][1] then
    redis.call('HSET', keys[entry[1]], entry[2], cjson.encode(entry[3]))
    restored = true
  end
end

if report.batch > last_batch then
  for _, entry in ipairs(report.additions) do add(unpack(entry)) end
end

local totals = {}
for i, entry in ipairs(report.known) do totals[i] = read(entry[1], entry[2]) end
return cjson.encode({
  totals = totals, held = held, restored = restored, secret = secret, calendar = calendar,
  clock = now + time[2] / 1e6,
})
