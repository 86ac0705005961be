-- Appends a setup change or a frame batch to a site's log. See networks.py.
local log, progress, record, sites, position, sender = unpack(KEYS)
local state = parse_fields(redis.call('HGETALL', progress))
local size, processed_bytes = tonumber(state.size or 0), tonumber(state.done or 0)
local ENTRY_OVERHEAD_BYTES = 64
local MAX_HISTORY_BYTES = 32e6
local SENDER_TTL_MS = 5000
local POSITION_TTL_S = 86400

local function append_entry(size_bytes, ...)
  size = size + size_bytes + ENTRY_OVERHEAD_BYTES
  redis.call('XADD', log, string.format('%d-0', size), 'added_ms', get_time_ms(), ...)
  redis.call('HSET', progress, 'size', size)
end

if ARGV[1] == 'setup' then return append_entry(#ARGV[2], 'setup', ARGV[2]) end

local args = {}
for i = 2, #ARGV, 2 do args[ARGV[i]] = ARGV[i + 1] end
if redis.call('EXISTS', record) == 0 then return 'gone' end
if (redis.call('GET', sender) or args.stream) ~= args.stream then return 'busy' end
if tonumber(redis.call('GET', position) or args.expected) ~= tonumber(args.expected) then return 'moved' end
redis.call('SET', sender, args.stream, 'PX', SENDER_TTL_MS)
local is_full = size - processed_bytes >= tonumber(args.backlog_bytes)
if is_full and args.live == '0' then return 'full' end

redis.call('SET', position, args.position, 'EX', POSITION_TTL_S)
redis.call('HSET', progress, 'frames', (state.frames or 0) + args.count, 'lost', (state.lost or 0) + args.lost,
  'time_s', args.time_s, 'heard_ms', get_time_ms(), 'live', args.live, 'simulated', args.simulated,
  'stream', args.stream)
if is_full then
  redis.call('HINCRBY', progress, 'shed', args.count)
  return 'shed'
end
append_entry(#args.links + #args.batch,
  'start', state.frames or 0, 'live', args.live, 'links', args.links, 'batch', args.batch)

-- Entries after the checkpoint are retained regardless of their size, since the next owner replays them.
local retained_bytes = math.min(args.history_bytes / redis.call('HLEN', sites), MAX_HISTORY_BYTES)
local min_id = math.min(size - retained_bytes, (state.checkpoint or 0) + 1)
if min_id > 0 then redis.call('XTRIM', log, 'MINID', string.format('%d', min_id)) end
return 'stored'
