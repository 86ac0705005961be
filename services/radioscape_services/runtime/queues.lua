-- Atomic queue operations: put, acknowledge and dead_letter. See queues.py.
-- In a shedding queue, `senders` is scored by bytes per sender, and `index` orders the entries by sender and age.
local stream, counts, senders, index, dead_letters, output, guard = unpack(KEYS)
local action, group, max_output_entries = ARGV[1], ARGV[2], ARGV[3]

local function format_index_member(sender, id)
  local ms, sequence = string.match(id, '(%d+)-(%d+)')
  return string.format('%s %020d %010d %s', sender, ms, sequence, id)
end

local function remove_entry(id, size, sender)
  local removed_count = redis.call('XDEL', stream, id)
  if redis.call('ZREM', index, format_index_member(sender, id)) == 1 then
    if tonumber(redis.call('ZINCRBY', senders, 0 - size, sender)) <= 0 then redis.call('ZREM', senders, sender) end
  end
  if redis.call('XLEN', stream) == 0 then -- also resets the counts of entries that were trimmed externally
    redis.call('HSET', counts, 'bytes', 0)
    redis.call('DEL', senders, index)
    return 0
  end
  return redis.call('HINCRBY', counts, 'bytes', 0 - size * removed_count)
end

local function discard_entry(id, entry, reason)
  local size = remove_entry(id, #(entry.payload or ''), entry.sender or '')
  redis.call('HINCRBY', counts, reason, 1)
  if (entry.stand_in or '') ~= '' then
    redis.call('XADD', output, 'MAXLEN', '~', max_output_entries, '*', 'payload', entry.stand_in, 'cause', reason)
  end
  return size
end

-- Returns the oldest entry after `after_id` of the sender with the most bytes, so that no sender starves the others.
local function select_entry_to_shed(after_id)
  for _, sender in ipairs(redis.call('ZREVRANGE', senders, 0, -1)) do
    local upper_bound = sender .. '!' -- '!' sorts directly after a space, and no name contains either
    local lower_bound = format_index_member(sender, after_id)
    local member = redis.call('ZRANGEBYLEX', index, '(' .. lower_bound, '(' .. upper_bound, 'LIMIT', 0, 1)[1]
    if member then
      local id = string.match(member, '%S+$')
      local stream_entry = redis.call('XRANGE', stream, id, id)[1]
      if stream_entry then return stream_entry end
      redis.call('ZREM', index, member) -- the entry was trimmed externally
      break
    end
  end
  return redis.call('XRANGE', stream, '(' .. after_id, '+', 'COUNT', 1)[1]
end

if action == 'put' then
  local payload, gap_payload, expected, max_bytes, sender = ARGV[4], ARGV[5], ARGV[6], tonumber(ARGV[7]), ARGV[8]
  if (redis.call('GET', guard) or expected) ~= expected then return {-1, 0} end
  if redis.call('EXISTS', stream) == 0 then redis.call('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM') end
  local id = redis.call('XADD', stream, '*', 'payload', payload, 'stand_in', gap_payload, 'sender', sender)
  if sender ~= '' then
    redis.call('ZINCRBY', senders, #payload, sender)
    redis.call('ZADD', index, 0, format_index_member(sender, id))
  end
  run_commands(9)
  local size, shed_count = redis.call('HINCRBY', counts, 'bytes', #payload), 0
  if max_bytes > 0 and size > max_bytes then
    -- Only unread entries are shed, since shedding in-flight ones would waste their processing.
    local last_delivered_id = '0-0'
    for _, info in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
      if parse_fields(info).name == group then last_delivered_id = parse_fields(info)['last-delivered-id'] end
    end
    while size > max_bytes do
      local stream_entry = select_entry_to_shed(last_delivered_id)
      if not stream_entry then break end
      size, shed_count = discard_entry(stream_entry[1], parse_fields(stream_entry[2]), 'shed'), shed_count + 1
    end
  end
  return {size, shed_count}
end

local id = ARGV[4]
if redis.call('XACK', stream, group, id) == 0 then return 0 end -- another consumer has acknowledged it
if action == 'acknowledge' then
  remove_entry(id, tonumber(ARGV[5]), ARGV[6])
  run_commands(7)
else
  local stream_entry = redis.call('XRANGE', stream, id, id)[1]
  local entry = stream_entry and parse_fields(stream_entry[2]) or {}
  redis.call('XADD', dead_letters, 'MAXLEN', ARGV[6], '*', 'payload', entry.payload or '', 'cause', ARGV[5])
  discard_entry(id, entry, 'dead')
end
return 1
