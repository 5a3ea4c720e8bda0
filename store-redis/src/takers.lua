-- The line of the takers that wait for a queue: a sorted set of their channels, scored by when each last looked.

-- A live taker looks every 30 s.
local PLACE_LIFE = 120000

local function leave_line(line, taker)
  if call('ZREM', line, taker) == 1 and call('EXISTS', line) == 0 then call('ZREM', deadlines, line) end
end

local function wake_taker(line)
  repeat
    local taker = call('ZRANGE', line, 0, 0)[1]
    if not taker then return end
    leave_line(line, taker)
  until call('PUBLISH', taker, '') > 0
  -- The woken taker may be frozen, or die. Its neighbour may share its fate, and the newest is the least likely to.
  for _, place in ipairs({0, -1}) do
    local taker = call('ZRANGE', line, place, place)[1]
    if taker then call('PUBLISH', taker .. ':standby', '') end
  end
end

-- Gives the queue's length, and whether the taker will be woken.
local function join_line(queue, line, taker)
  local length = call('LLEN', queue)
  if length > 0 then
    pcall(leave_line, line, taker)
    return {length, 0}
  end
  -- A full server refuses this write, and then the taker polls.
  if type(redis.pcall('ZADD', line, decimal(now()), taker)) == 'table' then return {0, 0} end
  call('ZREMRANGEBYSCORE', line, '-inf', decimal(now() - PLACE_LIFE))
  remove_after(line, PLACE_LIFE)
  return {0, 1}
end

