-- Adds one proxy's batch of usage, once, and tells it the totals and what the others hold.
--
-- KEYS: the hash of meters, then the hashes that the report names by their place here.
-- ARGV: the report, as JSON. Each value in those hashes is a JSON list of counts.

local report = cjson.decode(ARGV[1])
local now = tonumber(redis.call('TIME')[1])
local HOLD_SECONDS = 10  -- a proxy reports every second, so one that is silent has died
local DAY_SECONDS = 86400
local own_field = 'proxy:' .. report.proxy

local function read(entry)
  local text = redis.call('HGET', KEYS[entry[1]], entry[2])
  return text and cjson.decode(text) or {}
end

local function write(entry, counts)
  redis.call('HSET', KEYS[entry[1]], entry[2], cjson.encode(counts))
  redis.call('EXPIRE', KEYS[entry[1]], report.kept_days * DAY_SECONDS)
end

local last_batch, held = 0, {}
local meters = redis.call('HGETALL', KEYS[1])
for i = 1, #meters, 2 do
  local meter = cjson.decode(meters[i + 1])
  if meters[i] == own_field then
    last_batch = meter.batch
  elseif meter.at + HOLD_SECONDS >= now then
    for account, tokens in pairs(meter.held) do held[account] = (held[account] or 0) + tokens end
  elseif meter.at + DAY_SECONDS < now then
    redis.call('HDEL', KEYS[1], meters[i])
  end
end
-- This is the first write, so a store that is full or read-only refuses before anything is added.
redis.call('HSET', KEYS[1], own_field, cjson.encode({at = now, batch = report.batch, held = report.held}))
redis.call('EXPIRE', KEYS[1], report.kept_days * DAY_SECONDS)

local restored = false
for _, entry in ipairs(report.known) do
  if (read(entry)[1] or 0) < entry[3][1] then
    write(entry, entry[3])
    restored = true
  end
end

if report.batch > last_batch then
  for _, entry in ipairs(report.additions) do
    local counts = read(entry)
    for i, amount in ipairs(entry[3]) do counts[i] = (counts[i] or 0) + amount end
    write(entry, counts)
  end
end

local totals = {}
for i, entry in ipairs(report.known) do totals[i] = read(entry) end
return cjson.encode({totals = totals, held = held, restored = restored})
