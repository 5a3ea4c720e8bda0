-- Removes what dead handles leave. An expiry would do that too, but would let Redis evict the key.
local call = redis.call
local deadlines = KEYS[4]

local time = false
-- In Unix milliseconds.
local function now()
  time = time or call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- Lua would write a large number with an exponent.
local function decimal(number) return string.format('%.0f', number) end

-- A full server lets a script go on writing once it has removed something, so this comes last.
local function remove_overdue()
  for _, name in ipairs(call('ZRANGEBYSCORE', deadlines, '-inf', decimal(now()), 'LIMIT', 0, 1000)) do
    -- The command fails for a key whose slot is being moved.
    if type(redis.pcall('UNLINK', name)) == 'number' then call('ZREM', deadlines, name) end
  end
end

-- Each newcomer clears away others, so they cannot pile up.
local function remove_after(name, milliseconds)
  if call('ZADD', deadlines, decimal(now() + milliseconds), name) == 1 then remove_overdue() end
end

