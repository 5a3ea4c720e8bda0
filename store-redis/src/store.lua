-- Every request of a handle.
-- KEYS: the shard's epoch and history, the handle's receipts, the shard's deadlines, then the keys that
--       the operation is about.
-- ARGV: the epoch, the operation, the ttl in ms or 0, the request's id, the lowest id still in use,
--       the receipts' life in ms, the id of this run of the server, the run and number of a write
--       that must be here, then the operation's arguments. If the run has no id, the number is a receipt's.
-- It gives the operation's reply, and the run and number of the shard's newest write.
-- A key's name is also the channel on which its arrival is announced.
local epoch, operation, ttl = ARGV[1], ARGV[2], ARGV[3]
local history, receipts, key, argument = KEYS[2], KEYS[3], KEYS[5], ARGV[10]

if operation == 'greet' then
  -- A user without the channels learns so now.
  call('PUBLISH', KEYS[1], '')
  local found = call('GET', KEYS[1])
  if not found then
    call('SET', KEYS[1], epoch)
    if ttl ~= '0' then call('PEXPIRE', KEYS[1], ttl) end
  end
  -- A server that refuses writes can still be opened.
  pcall(remove_overdue)
  if key then pcall(on_leases, operation) end
  return {found or epoch, '', 0}
end

if call('GET', KEYS[1]) ~= epoch then
  return redis.error_reply('RESET the epoch has changed')
end

-- The history is a sorted set of the server's runs, scored by the number of the last write in each.
local newest = call('ZREVRANGE', history, 0, 0, 'WITHSCORES')
local run, number = newest[1] or '', tonumber(newest[2] or 0)
if ARGV[9] ~= '0' then
  local reached = number
  if ARGV[7] == '' then
    reached = call('ZREVRANGE', receipts, 0, 0, 'WITHSCORES')[2]
  elseif ARGV[8] ~= run then
    reached = call('ZSCORE', history, ARGV[8])
  end
  if tonumber(reached or 0) < tonumber(ARGV[9]) then return redis.error_reply('ROLLBACK a write is gone') end
end

local function answer(reply) return {reply, run, number} end

local function each(action)
  local replies = {}
  for index = 5, #KEYS do replies[index - 4] = action(KEYS[index]) end
  return replies
end

-- The operations below can be repeated without harm.
if operation == 'get' then
  -- The read stops once it has as many bytes as the argument says.
  local values, room = {}, tonumber(argument)
  for index = 5, #KEYS do
    local value = call('GET', KEYS[index])
    values[index - 4] = value
    room = room - (value and #value or 0)
    if room <= 0 then break end
  end
  return answer(values)
elseif operation == 'exists' then
  return answer(each(function(name) return call('EXISTS', name) end))
elseif operation == 'length' then
  return answer(call('LLEN', key))
elseif operation:sub(1, 6) == 'lease_' then
  return answer(on_leases(operation))
elseif operation == 'forget' then
  call('DEL', receipts)
  call('ZREM', deadlines, receipts)
  remove_overdue()
  return answer(0)
elseif operation == 'join_line' then
  return answer(join_line(key, KEYS[6], argument))
elseif operation == 'leave_line' then
  leave_line(KEYS[6], argument)
  if call('EXISTS', key) == 1 then wake_taker(KEYS[6]) end
  return answer(0)
elseif operation == 'take_turn' then
  -- A full server refuses the SET, and then every handle renews.
  return answer(redis.pcall('SET', key, '', 'NX', 'PX', argument) and 1 or 0)
elseif operation == 'renew' then
  return answer(each(function(name)
    local left = call('PTTL', name)
    return left >= 0 and left < tonumber(ttl) and call('PEXPIRE', name, ttl) or 0
  end))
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
    for index = 5, #KEYS do change('SET', KEYS[index], ARGV[index + 5]) end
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
    change('SET', key, ARGV[11])
    return '+'
  elseif operation == 'append' then
    local length = call('STRLEN', key) + #argument
    if length > tonumber(ARGV[11]) then return '-' .. length end
    change('APPEND', key, argument)
    return '+'
  elseif operation == 'delete' then
    return call('DEL', key) == 1 and '+' or '-'
  elseif operation == 'delete_all' then
    -- UNLINK frees a long queue on another thread.
    return '+' .. call('UNLINK', unpack(KEYS, 5))
  elseif operation == 'push' then
    change('RPUSH', key, argument)
    pcall(wake_taker, KEYS[6])
    return '+'
  elseif operation == 'pop' then
    local item = call('LPOP', key)
    -- The takers that were woken for the other items may be gone.
    if item and call('EXISTS', key) == 1 then pcall(wake_taker, KEYS[6]) end
    return item and '+' .. item or '-'
  end
end

-- The receipts are a sorted set of 'ID OUTCOME', scored by id. Its member 'floor' has the lowest id
-- in use, negated: anything below that is a stray copy of a request that is over.
local id, floor = ARGV[4], ARGV[5]
local known_floor = -tonumber(call('ZSCORE', receipts, 'floor') or 0)
if tonumber(id) < known_floor then return redis.error_reply('STALE the request is over') end

local outcome = call('ZRANGEBYSCORE', receipts, id, id)[1]
if outcome then
  outcome = outcome:sub(#id + 2)
else
  outcome = write()
  if type(outcome) == 'table' then return outcome end
  call('ZADD', receipts, id, id .. ' ' .. outcome)
  if outcome:sub(1, 1) == '+' then
    run, number = ARGV[7], number + 1
    if call('ZADD', history, number, run) == 1 then set_expiry(history) end
  end
end
if tonumber(floor) > known_floor then
  call('ZADD', receipts, '-' .. floor, 'floor')
  call('ZREMRANGEBYSCORE', receipts, 0, '(' .. floor)
end
-- This also gives a WAIT after a repeated request something to wait for.
if ttl == '0' then remove_after(receipts, ARGV[6]) else call('PEXPIRE', receipts, ARGV[6]) end
return answer(outcome)
