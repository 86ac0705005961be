# The platform on one host. README.md says which variables it needs.
name: radioscape

x-confined: &confined
  restart: unless-stopped
  read_only: true
  tmpfs: ["/tmp:mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  radioscape:
    <<: *confined
    image: &image ${RADIOSCAPE_IMAGE:-localhost/radioscape:dev}
    command: [serve, ingest, classifier, mapper, tracker, scheduler]
    init: true
    stop_grace_period: 20s
    environment:
      RADIOSCAPE_HOST: 0.0.0.0
      RADIOSCAPE_WORKERS: ${RADIOSCAPE_WORKERS:-2}
      RADIOSCAPE_ADMIN_TOKEN: ${RADIOSCAPE_ADMIN_TOKEN:?make one with openssl rand -hex 24}
      RADIOSCAPE_WRITE_TOKEN: ${RADIOSCAPE_WRITE_TOKEN:?make one with openssl rand -hex 24}
      RADIOSCAPE_READ_TOKEN: ${RADIOSCAPE_READ_TOKEN:?make one with openssl rand -hex 24}
      RADIOSCAPE_REDIS_URL: redis://redis:6379
      RADIOSCAPE_REDIS_PASSWORD: &redis-password ${REDIS_PASSWORD:?make one with openssl rand -hex 24}
    ports: ["127.0.0.1:7650:7650"]
    networks: [default, store]
    depends_on:
      redis: {condition: service_healthy}

  # It calls the platform with the browser's token, so it has no secret and no route to Redis.
  console:
    <<: *confined
    image: *image
    command: [serve, console]
    init: true
    environment:
      RADIOSCAPE_HOST: 0.0.0.0
      RADIOSCAPE_CONSOLE_PORT: "7653"
      RADIOSCAPE_CONSOLE_SERVER: radioscape:7650
      RADIOSCAPE_TLS: "off"
    ports: ["127.0.0.1:7651:7653"]

  redis:
    <<: *confined
    image: redis:7.2-bookworm
    user: redis
    # The password goes by standard input, since any user of the host can read a command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        requirepass "$$REDISCLI_AUTH"
        save ""
        appendonly yes
        appendfsync always
        auto-aof-rewrite-min-size 256mb
        rdbcompression no
        maxmemory 2gb
        maxmemory-policy noeviction
        END
    environment:
      REDISCLI_AUTH: *redis-password
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      start_period: 2m
    networks: [store]
    volumes: ["redis:/data"]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../charts/radioscape/rules:/etc/prometheus/rules:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?make one with openssl rand -hex 24}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/radioscape.yaml:ro
      - ./monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/radioscape.yaml:ro
      - ../charts/radioscape/dashboards:/etc/radioscape/dashboards:ro
      - grafana:/var/lib/grafana

networks:
  store: {internal: true}

volumes:
  redis:
  prometheus:
  grafana:
