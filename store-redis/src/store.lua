-- Every request of a handle.
-- KEYS: the shard's epoch, the handle's receipts, then the keys that the operation is about.
-- ARGV: the epoch, the operation, the ttl in ms or 0, the request's id, the lowest id still in use,
--       the receipts' life in ms, then the operation's arguments.
-- A key's name is also the channel on which its arrival is announced.
local call = redis.call
local epoch, operation, ttl = ARGV[1], ARGV[2], ARGV[3]
local key, argument = KEYS[3], ARGV[7]

if operation == 'greet' then
  -- A user without the channels learns so now.
  call('PUBLISH', KEYS[1], '')
  local found = call('GET', KEYS[1])
  if found then return found end
  call('SET', KEYS[1], epoch)
  if ttl ~= '0' then call('PEXPIRE', KEYS[1], ttl) end
  return epoch
end

if call('GET', KEYS[1]) ~= epoch then
  return redis.error_reply('RESET the epoch has changed')
end

local function each(action)
  local replies = {}
  for index = 3, #KEYS do replies[index - 2] = action(KEYS[index]) end
  return replies
end

-- These can be repeated without harm.
if operation == 'get' then
  return each(function(name) return call('GET', name) end)
elseif operation == 'exists' then
  return each(function(name) return call('EXISTS', name) end)
elseif operation == 'length' then
  return call('LLEN', key)
elseif operation == 'forget' then
  return call('DEL', KEYS[2])
elseif operation == 'take_turn' then
  -- A full server refuses this, and then everyone renews.
  return redis.pcall('SET', key, '', 'NX', 'PX', argument) and 1 or 0
elseif operation == 'renew' then
  return each(function(name)
    local left = call('PTTL', name)
    return left >= 0 and left < tonumber(ttl) and call('PEXPIRE', name, ttl) or 0
  end)
end

local function set_expiry(name)
  if ttl == '0' then return call('PERSIST', name) end
  -- Another handle of the job may have a longer ttl, and will renew only that often.
  call('PEXPIRE', name, string.format('%d', math.max(tonumber(ttl), call('PTTL', KEYS[1]))))
end

-- The announcement comes first, so that its failure leaves nothing applied.
local function change(command, name, value)
  if call('EXISTS', name) == 0 then call('PUBLISH', name, '') end
  call(command, name, value)
  set_expiry(name)
end

-- Gives '+' if it was done or '-' if not, and then any data.
local function write()
  if operation == 'set' then
    for index = 3, #KEYS do change('SET', KEYS[index], ARGV[index + 4]) end
    return '+'
  elseif operation == 'add' then
    -- The sum is read back as text, because Lua's numbers are doubles.
    if call('EXISTS', key) == 0 then
      change('SET', key, argument)
    else
      local reply = redis.pcall('INCRBY', key, argument)
      if type(reply) == 'table' then
        if not (reply.err:find('not an integer') or reply.err:find('overflow')) then return reply end
        return '-' .. call('GETRANGE', key, 0, 31)
      end
      set_expiry(key)
    end
    return '+' .. call('GET', key)
  elseif operation == 'compare_set' then
    local current = call('GET', key)
    if (current or '') ~= argument then return current and '-=' .. current or '-' end
    change('SET', key, ARGV[8])
    return '+'
  elseif operation == 'append' then
    local length = call('STRLEN', key) + #argument
    if length > tonumber(ARGV[8]) then return '-' .. length end
    change('APPEND', key, argument)
    return '+'
  elseif operation == 'delete' then
    return call('DEL', key) == 1 and '+' or '-'
  elseif operation == 'push' then
    change('RPUSH', key, argument)
    return '+'
  elseif operation == 'pop' then
    local item = call('LPOP', key)
    return item and '+' .. item or '-'
  end
end

-- The receipts are a sorted set of 'ID OUTCOME', scored by id. Its member 'floor' has the lowest id
-- in use, negated: anything below that is a stray copy of a request that is over.
local receipts, id, floor = KEYS[2], ARGV[4], ARGV[5]
local known_floor = -tonumber(call('ZSCORE', receipts, 'floor') or 0)
if tonumber(id) < known_floor then return redis.error_reply('STALE the request is over') end

local outcome = call('ZRANGEBYSCORE', receipts, id, id)[1]
if outcome then
  outcome = outcome:sub(#id + 2)
else
  outcome = write()
  if type(outcome) == 'table' then return outcome end
  call('ZADD', receipts, id, id .. ' ' .. outcome)
end
if tonumber(floor) > known_floor then
  call('ZADD', receipts, '-' .. floor, 'floor')
  call('ZREMRANGEBYSCORE', receipts, 0, '(' .. floor)
end
-- This also gives a WAIT after a repeated request something to wait for.
call('PEXPIRE', receipts, ARGV[6])
return outcome
