-- Decides requests of the gate in order, as `policy::Account` does: all of a request's charges are spent, or none. Times
-- are in microseconds.
-- KEYS: each charge's account.
-- ARGV: for each request, how many charges it has, negated if nothing is to be spent. Then for each charge the number
-- of its terms, and after a new number the terms: the kind of meter, count, period, capacity, cost, longest delay, and 1
-- for a dry run.
-- Returns four doubles for each charge: the wait, what remains, the time until there is more, and until it is whole.

---One table serves all charges that have its terms, one after the other. No request has two of them.
---@class Account
---@field key string
---@field meter Meter
---@field count integer
---@field period integer
---@field capacity integer
---@field cost integer
---@field max_delay integer
---@field dry_run boolean
---@field wait integer
---@field remaining integer
---@field turn integer When the last charge had its turn, which is ahead while requests queue. 0 if there was none.
---@field a integer The meter's state as of `turn`.
---@field b integer
---@field oldest_total integer Of a log's oldest charge that still counts. 0 if there is none.
---@field oldest_cost integer
---@field oldest_turn integer

---@class Meter
---@field load fun(account: Account) Raises an error on junk.
---@field remaining fun(account: Account, at: integer): integer
---@field wait fun(account: Account, at: integer, cost: integer): integer
---@field spend fun(account: Account, at: integer) Leaves `turn` to the caller.
---@field save fun(account: Account, life_ms: integer)

local floor, ceil, fmod, min, max = math.floor, math.ceil, math.fmod, math.min, math.max
local pack = struct.pack
-- Ten years, and twice the longest delay.
local MAX_WAIT, MAX_LEAD = 3.2e14, 120e6

---@param x integer
---@param y integer
---@param divisor integer
---@return integer quotient Of x * y, which may be too large for a double.
---@return integer remainder
local function scale(x, y, divisor)
  if x * y < 2 ^ 53 then
    local remainder = fmod(x * y, divisor)
    return (x * y - remainder) / divisor, remainder
  end
  local quotient, remainder = 0, 0
  for shift = 48, 0, -8 do
    local sum = remainder * 256 + floor(x / 2 ^ shift) % 256 * y
    remainder = fmod(sum, divisor)
    quotient = quotient * 256 + (sum - remainder) / divisor
  end
  return quotient, remainder
end

---@param account Account
local function load_text(account)
  local text = redis.call('GET', account.key)
  if text then
    local turn, a, b = string.match(text, '^(%d+) (%d+) (%d+)$')
    account.turn, account.a, account.b = tonumber(turn), tonumber(a), tonumber(b)
    assert(account.a < 2 ^ 42 and account.b < 2 ^ 42)
  end
end

---@param account Account
---@param life_ms integer
local function save_text(account, life_ms)
  redis.call('SET', account.key, string.format('%d %d %d', account.turn, account.a, account.b), 'PX', digits(life_ms))
end

---@type table<string, fun(): Meter> Only the meters that a batch needs are built.
local meters = {}

-- `a` is whole tokens, and `b` the part of the next, in `period`ths.
function meters.bucket()
  ---@type fun(account: Account, at: integer): integer, integer
  local function level(account, at)
    if account.turn == 0 then
      return account.capacity, 0
    end
    if at == account.turn and account.a < account.capacity and account.b < account.period then
      return account.a, account.b
    end
    local tokens, part = scale(at - account.turn, account.count, account.period)
    tokens, part = tokens + account.a, part + min(account.b, account.period - 1)
    if part >= account.period then
      tokens, part = tokens + 1, part - account.period
    end
    return min(tokens, account.capacity), tokens < account.capacity and part or 0
  end

  return {
    load = load_text,
    save = save_text,
    remaining = level,
    wait = function(account, at, cost)
      local tokens, part = level(account, at)
      if tokens >= cost then
        return 0
      end
      local time, remainder = scale(cost - tokens, account.period, account.count)
      return min(time + ceil((remainder - part) / account.count), MAX_WAIT)
    end,
    spend = function(account, at)
      local tokens, part = level(account, at)
      account.a, account.b = tokens - account.cost, part
    end,
  }
end

---`a` is the count of the window that `turn` is in, and `b` that of the one before. Windows start at the Unix epoch.
---@param slides boolean
---@return Meter
local function window(slides)
  ---@type fun(account: Account, at: integer): current: integer, previous: integer, left: integer
  local function counts(account, at)
    local start = at - fmod(at, account.period)
    local left = start + account.period - at
    if account.turn >= start then
      return account.a, account.b, left
    end
    return 0, slides and account.turn >= start - account.period and account.a or 0, left
  end

  ---How much of the previous window may still overlap, if `spare` is left for it.
  ---@type fun(account: Account, previous: integer, spare: integer): integer
  local function overlap(account, previous, spare)
    return previous <= spare and account.period or (scale(spare, account.period, previous))
  end

  return {
    load = load_text,
    save = save_text,
    remaining = function(account, at)
      local current, previous, left = counts(account, at)
      local weighted, remainder = scale(previous, left, account.period)
      return max(account.capacity - current - weighted - min(remainder, 1), 0)
    end,
    wait = function(account, at, cost)
      local current, previous, left = counts(account, at)
      local spare = account.capacity - cost
      if current <= spare then
        return max(left - overlap(account, previous, spare - current), 0)
      end
      return left + account.period - overlap(account, slides and current or 0, spare)
    end,
    spend = function(account, at)
      local current, previous = counts(account, at)
      account.a, account.b = current + account.cost, previous
    end,
  }
end

function meters.fixed()
  return window(false)
end

function meters.sliding()
  return window(true)
end

-- A sorted set with one member for each charge, whatever its cost: "TOTAL COST", by its turn. TOTAL is all that had
-- been spent by then, and `a` is the newest TOTAL.
function meters.log()
  ---@type fun(found: string[]): total: integer, cost: integer, turn: integer
  local function parse(found)
    local total, cost = string.match(found[1], '^(%d+) (%d+)$')
    assert(#total == 16)
    return tonumber(total), tonumber(cost), tonumber(found[2])
  end

  ---@type fun(account: Account, rank: integer|string): string[]
  local function ranked(account, rank)
    return redis.call('ZRANGE', account.key, rank, rank, 'WITHSCORES')
  end

  ---The turn of the charge that spent the unit with this number, or 0 if it is no longer in the log.
  ---@type fun(account: Account, unit: integer): integer
  local function turn_of(account, unit)
    if unit <= account.oldest_total and unit > account.oldest_total - account.oldest_cost then
      return account.oldest_turn
    end
    local total, cost, turn = parse(ranked(account, 0))
    if total >= unit then
      return total - cost < unit and turn or 0
    end
    local before, reached = 0, redis.call('ZCARD', account.key) - 1
    while reached - before > 1 do
      local middle = floor((before + reached) / 2)
      if parse(ranked(account, middle)) >= unit then
        reached = middle
      else
        before = middle
      end
    end
    return (select(3, parse(ranked(account, reached))))
  end

  return {
    load = function(account)
      account.oldest_total = 0
      local newest = ranked(account, '-1')
      if #newest > 0 then
        account.a, account.b, account.turn = parse(newest)
        assert(account.a < 2 ^ 52)
      end
    end,
    remaining = function(account, at)
      if account.turn <= at - account.period then
        return account.capacity
      end
      local since = '(' .. digits(at - account.period)
      local oldest = redis.call('ZRANGEBYSCORE', account.key, since, '+inf', 'WITHSCORES', 'LIMIT', '0', '1')
      local total, cost, turn = parse(oldest)
      account.oldest_total, account.oldest_cost, account.oldest_turn = total, cost, turn
      return max(account.capacity - max(account.a - total + cost, 0), 0)
    end,
    wait = function(account, at, cost)
      local unit = account.a - account.capacity + cost
      if unit <= 0 then
        return 0
      end
      return max((unit == account.a and account.turn or turn_of(account, unit)) + account.period - at, 0)
    end,
    spend = function(account)
      account.a = account.a + account.cost
    end,
    save = function(account, life_ms)
      redis.call('ZADD', account.key, digits(account.turn), string.format('%016d %d', account.a, account.cost))
      redis.call('ZREMRANGEBYSCORE', account.key, '-inf', digits(account.turn - account.period))
      redis.call('PEXPIRE', account.key, digits(life_ms))
    end,
  }
end

---@param account Account
---@param cost integer
---@return integer
local function wait_for(account, cost)
  local start = max(now, account.turn)
  return start - now + account.meter.wait(account, start, cost)
end

---@param account Account
local function read(account)
  account.turn, account.a, account.b = 0, 0, 0
  account.meter.load(account)
  assert(account.turn <= now + MAX_LEAD)
  account.remaining = account.turn > now and 0 or (account.meter.remaining(account, now))
  account.wait = account.remaining >= account.cost and 0 or wait_for(account, account.cost)
end

---@param account Account
---@param spends boolean
---@return string
local function settle(account, spends)
  local wait, remaining, cost = account.wait, account.remaining, account.cost
  if spends then
    account.meter.spend(account, now + wait)
    account.turn, remaining = now + wait, wait > 0 and 0 or remaining - cost
  end
  local reset = wait_for(account, account.capacity)
  if spends then
    account.meter.save(account, floor(reset / 1000) + 1000)
  end
  local more = remaining - remaining % cost + cost
  return pack('<dddd', wait, remaining, more < account.capacity and wait_for(account, more) or reset, reset)
end

---@type table<string, Account> By the number of their terms.
local accounts = {}
---@type Account[] Those of the request at hand.
local charged = {}
local answers, answered, at = {}, 0, 1
while ARGV[at] do
  local charges = tonumber(ARGV[at])
  local admitted = charges > 0
  charges, at = math.abs(charges), at + 1
  for index = 1, charges do
    local account = accounts[ARGV[at]]
    if not account then
      local kind, count, period, capacity, cost, max_delay, dry_run = unpack(ARGV, at + 1, at + 7)
      account = {
        meter = meters[kind](),
        count = tonumber(count),
        period = tonumber(period),
        capacity = tonumber(capacity),
        cost = tonumber(cost),
        max_delay = tonumber(max_delay),
        dry_run = dry_run == '1',
      }
      accounts[ARGV[at]], at = account, at + 7
    end
    charged[index], account.key, at = account, KEYS[answered + index], at + 1
    if not pcall(read, account) then
      junk = junk + redis.call('UNLINK', account.key)
      read(account)
    end
    admitted = admitted and (account.wait <= account.max_delay or account.dry_run)
  end
  for index = 1, charges do
    local account = charged[index]
    answers[answered + index] = settle(account, admitted and account.wait <= account.max_delay)
  end
  answered = answered + charges
end
return { junk, table.concat(answers) }
