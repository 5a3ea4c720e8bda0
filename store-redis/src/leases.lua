-- The operations on leases, which store.lua calls. They leave no receipt and are no part of the history.
-- KEYS, from the fifth: the index, the expiries, the records, the last token, the lengths of the watched
--       prefixes, and what each prefix's channel starts with.
-- ARGV, from the tenth: a name, a holder, a ttl in ms and a value. For a listing: a prefix, the bound
--       at which the page starts, and whether the caller watches.
local function on_leases(operation)
  local index, expiries, records, last_token, watched, channel = unpack(KEYS, 5)
  local name, holder = ARGV[10], ARGV[11]
  local now = now()

  local function remove(...)
    call('ZREM', index, ...)
    call('ZREM', expiries, ...)
    call('HDEL', records, ...)
  end

  -- Watchers time expiries themselves, so nothing is announced.
  repeat
    local over = call('ZRANGEBYSCORE', expiries, '-inf', '(' .. decimal(now), 'LIMIT', 0, 1000)
    if #over > 0 then remove(unpack(over)) end
  until #over < 1000

  -- Layout 1 allows these keys an expiry, which would let Redis evict them.
  local function persist()
    for _, key in ipairs({index, expiries, records, watched}) do
      if call('PTTL', key) >= 0 then call('PERSIST', key) end
    end
  end
  if operation == 'greet' then return persist() end

  -- A listing gives names and their records in turn, whether there may be more, and in how many ms to look again.
  if operation == 'lease_list' then
    local is_watching, pause = ARGV[12] == '1', 30000
    if is_watching then
      -- A full server refuses this write, and then the watcher polls.
      if type(redis.pcall('SADD', watched, #name)) == 'table' then
        pause = 200
      else
        pcall(remove_after, watched, 60000)
      end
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

  -- Only the watchers of a prefix of this name hear of the change.
  local function announce()
    for _, length in ipairs(call('SMEMBERS', watched)) do
      if tonumber(length) <= #name then call('PUBLISH', channel .. name:sub(1, length), '') end
    end
  end

  local token, owner = (call('HGET', records, name) or ''):match('^(%d+) (%d+) ')
  if operation == 'lease_acquire' and not token then
    announce()
    -- With the clock in it, a token also grows past a token that a failover has lost.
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
  call('ZADD', expiries, decimal(now + ARGV[12]), name)
  persist()
  return token
end

