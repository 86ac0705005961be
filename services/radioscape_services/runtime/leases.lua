-- Atomic lease operations: fenced writes and renewal. See leases.py.
-- `owners` maps each resource to its grant, "EPOCH REPLICA", or '' if it is free. `replicas` is scored by expiry time.
local owners, replicas, epochs = KEYS[1], KEYS[2], KEYS[3]

if ARGV[1] == 'write' then
  if redis.call('HGET', owners, ARGV[2]) ~= ARGV[3] then return 0 end
  run_commands(4)
  return 1
end

local local_replica, now_ms = ARGV[2], get_time_ms()
for i = 4, #ARGV, 2 do -- grants to release
  if redis.call('HGET', owners, ARGV[i]) == ARGV[i + 1] then redis.call('HSET', owners, ARGV[i], '') end
end
redis.call('ZADD', replicas, now_ms + ARGV[3], local_replica)
redis.call('ZREMRANGEBYSCORE', replicas, '-inf', now_ms)
local live_replicas, lease_counts = redis.call('ZRANGE', replicas, 0, -1), {}
for _, replica in ipairs(live_replicas) do lease_counts[replica] = 0 end

local grants, owned, unowned, resource_count = parse_fields(redis.call('HGETALL', owners)), {}, {}, 0
for resource, grant in pairs(grants) do
  local replica = grant:match(' (.*)')
  if replica and lease_counts[replica] then
    lease_counts[replica] = lease_counts[replica] + 1
  else
    table.insert(unowned, resource)
  end
  if replica == local_replica then table.insert(owned, {resource, grant}) end
  resource_count = resource_count + 1
end

-- The remainder goes to the replicas that own the most, which minimizes reassignments.
local rank = 0
local local_count = lease_counts[local_replica]
for replica, count in pairs(lease_counts) do
  if count > local_count or (count == local_count and replica < local_replica) then rank = rank + 1 end
end
local quota = math.floor(resource_count / #live_replicas) + (rank < resource_count % #live_replicas and 1 or 0)
local takeover_count = 0

for _, resource in ipairs(unowned) do
  if #owned >= quota then break end
  -- The clock is a lower bound, so that epochs increase even after Redis has lost its data.
  local epoch = string.format('%d', math.max((redis.call('GET', epochs) or 0) + 1, now_ms * 1000))
  redis.call('SET', epochs, epoch)
  redis.call('HSET', owners, resource, epoch .. ' ' .. local_replica)
  table.insert(owned, {resource, epoch .. ' ' .. local_replica})
  if grants[resource] ~= '' then takeover_count = takeover_count + 1 end
end
return {owned, quota, takeover_count}
