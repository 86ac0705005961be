# Prometheus loads this file as it is. The chart's PrometheusRule narrows each namespace matcher to its own release,
# so every selector needs one. A Redis outage stops every service and freezes the gauges, so the alerts that it would
# cause are suppressed while no replica can use Redis.
groups:
  - name: radioscape
    rules:
      - alert: RadioscapeRedisUnavailable
        expr: max by (namespace) (radioscape_redis_up{namespace=~".*"}) == 0
        for: 2m # a restart takes less
        labels: {severity: critical}
        annotations:
          summary: "No replica can use Redis, so no data is stored or processed."
          action: Check Redis's pod, disk and memory. `radioscape status` and the services' logs give the error.

      - alert: RadioscapeServiceNotServing
        # Also a service whose replicas have all gone, and so report nothing.
        expr: |
          group by (namespace, service) (last_over_time(radioscape_serving{namespace=~".*"}[1d]))
            unless max by (namespace, service) (radioscape_serving{namespace=~".*"}) == 1
            unless on (namespace) max by (namespace) (radioscape_redis_up{namespace=~".*"}) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "No {{ $labels.service }} replica is serving."
          action: Run `radioscape status` or read the pod's log for the cause.

      - alert: RadioscapeBacklog
        # A build is unfinished for as long as it runs, so it is given longer.
        expr: |
          (
            max by (namespace, queue) (radioscape_backlog_age_seconds{namespace=~".*", queue!="builds"}) > 15
              or max by (namespace, queue) (radioscape_backlog_age_seconds{namespace=~".*", queue="builds"}) > 3600
          )
            unless on (namespace) max by (namespace) (radioscape_redis_up{namespace=~".*"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Work has waited {{ $value | humanizeDuration }} in {{ $labels.queue }}."
          action: Add classifiers for images, mappers for scans and builds, or trackers for links.

      - alert: RadioscapeShedding
        expr: |
          sum by (namespace, queue) (increase(radioscape_shed_total{namespace=~".*"}[2m])) > 0
            or label_replace(
              sum by (namespace) (increase(radioscape_frames_total{namespace=~".*", stage="shed"}[2m])),
              "queue", "links", "", ""
            ) > 0
        for: 3m # longer than the window, so that one bad moment is not an alert
        labels: {severity: warning}
        annotations:
          summary: "Live data keeps being shed from {{ $labels.queue }}."
          action: Add classifiers for images or trackers for links, or lower the sensors' rates.

      - alert: RadioscapeDeadLetters
        expr: sum by (namespace, queue) (increase(radioscape_dead_letters_total{namespace=~".*"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Messages in {{ $labels.queue }} failed repeatedly and were set aside."
          action: Run `radioscape status --dead-letters` for the causes, and send the data again once they are fixed.

      - alert: RadioscapeSensorSilent
        expr: |
          max by (namespace, kind, sensor, data) (radioscape_sensor_lost{namespace=~".*"})
            unless on (namespace) max by (namespace) (radioscape_redis_up{namespace=~".*"}) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The live {{ $labels.kind }} {{ $labels.sensor }} stopped sending {{ $labels.data }} data."
          action: Check that sensor's power, network and token.

      - alert: RadioscapeNodeDead
        expr: |
          sum by (namespace) (radioscape_dead_nodes{namespace=~".*"}) > 0
            unless on (namespace) max by (namespace) (radioscape_redis_up{namespace=~".*"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} node(s) of the sensor networks are not heard."
          action: Run `radioscape status` to see which, and check its power. Calibrate again if it has moved.

      - alert: RadioscapeScheduleStale
        expr: |
          max by (namespace) (radioscape_schedule_age_seconds{namespace=~".*"}) > 3
            unless on (namespace) max by (namespace) (radioscape_redis_up{namespace=~".*"}) == 0
        for: 1m # a takeover takes seconds
        labels: {severity: critical}
        annotations:
          summary: "No scheduler has written the schedule for {{ $value | humanizeDuration }}."
          action: Read the schedulers' logs and check that Redis takes writes, then restart them.
