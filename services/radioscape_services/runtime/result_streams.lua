-- Trims a result stream to a total size in bytes. See result_streams.py.
-- Each entry is measured once. The stream `sizes` has one entry for each measured chunk, with the id of the chunk's
-- last entry and the running byte total before (`start`) and after (`end`) it.
local stream, sizes = KEYS[1], KEYS[2]
local max_bytes, max_entries = tonumber(ARGV[1]), tonumber(ARGV[2])
local ENTRY_OVERHEAD_BYTES = 32 -- about what a stream node spends on an id and field lengths
local CHUNK_BYTES = max_bytes / 64 -- the granularity of trimming
local READ_ENTRIES = 8 -- few, since one entry can hold megabytes
local MAX_CALL_BYTES = 2 ^ 22 -- blocks Redis for a few milliseconds

-- A write first, since Redis then allows the script's other writes even when it is out of memory.
redis.call('XTRIM', stream, 'MAXLEN', '~', max_entries)
local oldest = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
if oldest then redis.call('XTRIM', sizes, 'MINID', oldest[1]) else redis.call('DEL', sizes) end

local last_chunk = redis.call('XREVRANGE', sizes, '+', '-', 'COUNT', 1)[1]
local last_id = last_chunk and last_chunk[1] or '0-0'
local total_bytes = last_chunk and tonumber(parse_fields(last_chunk[2])['end']) or 0
local call_start, chunk_start, has_more = total_bytes, total_bytes, true
while has_more and total_bytes - call_start < MAX_CALL_BYTES do
  local entries = redis.call('XRANGE', stream, '(' .. last_id, '+', 'COUNT', READ_ENTRIES)
  has_more = #entries == READ_ENTRIES
  for _, entry in ipairs(entries) do
    last_id, total_bytes = entry[1], total_bytes + ENTRY_OVERHEAD_BYTES
    for _, value in ipairs(entry[2]) do total_bytes = total_bytes + #value end
    if total_bytes - chunk_start >= CHUNK_BYTES then
      redis.call('XADD', sizes, last_id, 'start', chunk_start, 'end', total_bytes)
      chunk_start = total_bytes
    end
  end
end
if total_bytes > chunk_start then redis.call('XADD', sizes, last_id, 'start', chunk_start, 'end', total_bytes) end

-- Whole chunks are removed, oldest first. The newest entry always remains, so that resume tokens stay valid.
local previous_id
while true do
  local chunk = redis.call('XRANGE', sizes, previous_id and '(' .. previous_id or '-', '+', 'COUNT', 1)[1]
  if not chunk or total_bytes - tonumber(parse_fields(chunk[2]).start) <= max_bytes then break end
  previous_id = chunk[1]
end
if previous_id then
  redis.call('XTRIM', stream, 'MINID', previous_id)
  if previous_id ~= last_id then redis.call('XDEL', stream, previous_id) end
end
return has_more and 1 or 0
