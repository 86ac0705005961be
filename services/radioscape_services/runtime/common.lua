-- Prepended to every script by `load_script` in store.py.
local function parse_fields(list)
  local fields = {}
  for i = 1, #list, 2 do fields[list[i]] = list[i + 1] end
  return fields
end

-- Executes the length-prefixed commands in ARGV, starting at `index`.
local function run_commands(index)
  while index <= #ARGV do
    local last_index = index + ARGV[index]
    redis.call(unpack(ARGV, index + 1, last_index))
    index = last_index + 1
  end
end

local function get_time_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

