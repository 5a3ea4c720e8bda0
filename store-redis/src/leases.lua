-- The operations on leases, which store.lua calls. They leave no receipt and are no part of the history.
-- KEYS, from the fourth: the index, the expiries, the records, the last token, the lengths of the watched
--       prefixes, and what each prefix's channel starts with.
-- ARGV, from the tenth: a name, a holder, a ttl in ms and a value. For a listing: a prefix, the bound
--       at which the page starts, and whether the caller watches.
local function on_leases(operation)
  local call = redis.call
  local index, expiries, records, last_token, watched, channel = unpack(KEYS, 4)
  local name, holder = ARGV[10], ARGV[11]
  local time = call('TIME')
  local now = time[1] * 1000 + math.floor(time[2] / 1000)

  -- Lua would write a large number with an exponent.
  local function decimal(number) return string.format('%.0f', number) end

  local function remove(...)
    call('ZREM', index, ...)
    call('ZREM', expiries, ...)
    call('HDEL', records, ...)
  end

  -- Watchers time these themselves, so nothing is announced.
  repeat
    local over = call('ZRANGEBYSCORE', expiries, '-inf', '(' .. decimal(now), 'LIMIT', 0, 1000)
    if #over > 0 then remove(unpack(over)) end
  until #over < 1000

  -- It gives names and their records in turn, whether there may be more, and in how many ms to look again.
  if operation == 'lease_list' then
    local is_watching, pause = ARGV[12] == '1', 30000
    if is_watching then
      -- A full server refuses this, and then the watcher polls.
      if type(redis.pcall('SADD', watched, #name)) == 'table' then pause = 200 end
      redis.pcall('PEXPIRE', watched, 60000)
    end
    local names = call('ZRANGEBYLEX', index, ARGV[11], '(' .. name .. '\255', 'LIMIT', 0, 1000)
    local page, room = {}, 4194304
    for _, listed in ipairs(names) do
      if room <= 0 then return {page, 1, pause} end
      local record = call('HGET', records, listed) or ''
      page[#page + 1] = listed
      page[#page + 1] = record
      room = room - #listed - #record
      if is_watching then pause = math.min(pause, (call('ZSCORE', expiries, listed) or now) + 1 - now) end
    end
    return {page, #names == 1000 and 1 or 0, pause}
  end

  -- Only those who watch a prefix of this name hear of it.
  local function announce()
    for _, length in ipairs(call('SMEMBERS', watched)) do
      if tonumber(length) <= #name then call('PUBLISH', channel .. name:sub(1, length), '') end
    end
  end

  local token, owner = (call('HGET', records, name) or ''):match('^(%d+) (%d+) ')
  if operation == 'lease_acquire' and not token then
    announce()
    -- With the clock in it, it also grows past a token that a failover has lost.
    token = decimal(math.max((call('GET', last_token) or 0) + 1, time[1] * 1000000 + time[2]))
    call('SET', last_token, token)
    call('HSET', records, name, token .. ' ' .. holder .. ' ' .. ARGV[13])
    call('ZADD', index, 0, name)
  elseif owner ~= holder then
    return false
  elseif operation == 'lease_release' then
    announce()
    remove(name)
    return token
  end

  -- A full server lets a script go on writing once it has removed something.
  call('ZREM', expiries, name)
  local ttl = tonumber(ARGV[12])
  call('ZADD', expiries, decimal(now + ttl), name)
  -- So that the last holders leave nothing behind if they die.
  if call('PTTL', expiries) < 2 * ttl then
    for _, key in ipairs({index, expiries, records}) do call('PEXPIREAT', key, decimal(now + 3 * ttl)) end
  end
  return token
end

