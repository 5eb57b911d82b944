-- Tries each command that the other scripts use, and each kind of key, and leaves nothing behind.
--
-- ARGV: the keys' prefix. The answer is the first command that failed and its error, or nothing.

local prefix = ARGV[1] .. ':'
local scratch = prefix .. 'never-set'
local commands = {
  {'TIME'}, {'DEL', scratch}, {'HDEL', scratch, 'check'}, {'HGET', scratch, 'check'},
  {'HGETALL', scratch}, {'HSCAN', scratch, 0}, {'EXPIRE', scratch, 1}, {'PERSIST', scratch},
  {'HSET', scratch, 'check', 1}, {'DEL', scratch},
}
for _, name in ipairs({
  'meters', 'deployment', 'tenant:check', 'pool:check', 'usage:check', 'estimated:check', 'spent:check',
}) do
  commands[#commands + 1] = {'HGET', prefix .. name, 'check'}
  commands[#commands + 1] = {'HDEL', prefix .. name, 'check'}
end

for _, command in ipairs(commands) do
  local reply = redis.pcall(unpack(command))
  if type(reply) == 'table' and reply.err then
    return {table.concat(command, ' ', 1, math.min(#command, 2)), reply.err}
  end
end
return {}
