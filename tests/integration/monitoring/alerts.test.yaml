# Cases for `promtool test rules`. The namespace `bad` meets each alert condition, and `good` is just below it.
rule_files: [../../../charts/radioscape/rules/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: an unhealthy or absent service fires, unless one replica is healthy
    interval: 1m
    input_series:
      - {series: 'radioscape_serving{namespace="bad", service="mapper", pod="a"}', values: 0x60}
      - {series: 'radioscape_serving{namespace="bad", service="tracker", pod="b"}', values: 1 1 stale}
      - {series: 'radioscape_serving{namespace="good", service="mapper", pod="a"}', values: 0x60}
      - {series: 'radioscape_serving{namespace="good", service="mapper", pod="b"}', values: 1x60}
      - {series: 'radioscape_serving{namespace="good", service="tracker", pod="old"}', values: 1 1 stale}
      - {series: 'radioscape_serving{namespace="good", service="tracker", pod="new"}', values: _ _ _ 1x60}
    promql_expr_test:
      - {expr: &firing 'ALERTS{alertstate="firing"}', eval_time: 2m, exp_samples: []}
      - expr: &fired sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="RadioscapeServiceNotServing", namespace="bad", service="mapper"}', value: 1}
          - {labels: '{alertname="RadioscapeServiceNotServing", namespace="bad", service="tracker"}', value: 1}

  - name: backlogs are not summed over replicas, and builds have a longer age threshold
    interval: 1m
    input_series:
      - {series: 'radioscape_backlog_age_seconds{namespace="bad", queue="scans", pod="a"}', values: 90x10}
      - {series: 'radioscape_backlog_age_seconds{namespace="bad", queue="scans", pod="b"}', values: 90x10}
      - {series: 'radioscape_backlog_age_seconds{namespace="bad", queue="builds", pod="a"}', values: 4000x10}
      - {series: 'radioscape_backlog_age_seconds{namespace="good", queue="scans", pod="a"}', values: 10x10}
      - {series: 'radioscape_backlog_age_seconds{namespace="good", queue="scans", pod="b"}', values: 10x10}
      - {series: 'radioscape_backlog_age_seconds{namespace="good", queue="builds", pod="a"}', values: 600x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *fired
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="RadioscapeBacklog", namespace="bad", queue="scans"}', value: 1}
          - {labels: '{alertname="RadioscapeBacklog", namespace="bad", queue="builds"}', value: 1}

  - name: sustained shedding fires, but a single spike or a counter reset does not
    interval: 30s
    input_series:
      - {series: 'radioscape_shed_total{namespace="bad", queue="images-live"}', values: 0+5x20}
      - {series: 'radioscape_frames_total{namespace="bad", stage="shed"}', values: 0+5x20}
      - {series: 'radioscape_shed_total{namespace="good", queue="images-live"}', values: 0x6 900x6 0x6}
      - {series: 'radioscape_frames_total{namespace="good", stage="tracked"}', values: 0+5x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: group without (alertstate, severity) (last_over_time(ALERTS{alertstate="firing"}[10m]))
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RadioscapeShedding", namespace="bad", queue="images-live"}', value: 1}
          - {labels: '{alertname="RadioscapeShedding", namespace="bad", queue="links"}', value: 1}

  - name: a new dead letter fires for 30 minutes
    interval: 1m
    input_series:
      - {series: 'radioscape_dead_letters_total{namespace="bad", queue="scans"}', values: 0 0 1x40}
      - {series: 'radioscape_dead_letters_total{namespace="good", queue="scans"}', values: 7x42}
    promql_expr_test:
      - expr: *fired
        eval_time: 3m
        exp_samples: [{labels: '{alertname="RadioscapeDeadLetters", namespace="bad", queue="scans"}', value: 1}]
      - {expr: *firing, eval_time: 35m, exp_samples: []}

  - name: each lost sensor is named once, and a silent one that ended its stream is not
    interval: 1m
    input_series:
      - {series: 'radioscape_sensor_lost{namespace="bad", kind="radio", sensor="roof", data="real", pod="a"}', values: 1x10}
      - {series: 'radioscape_sensor_lost{namespace="bad", kind="radio", sensor="roof", data="real", pod="b"}', values: 1x10}
      - series: radioscape_sensors{namespace="good", kind="radio", state="silent", source="live", data="real"}
        values: 1x10
    alert_rule_test:
      - {alertname: RadioscapeSensorSilent, eval_time: 1m, exp_alerts: []}
      - alertname: RadioscapeSensorSilent
        eval_time: 3m
        exp_alerts:
          - exp_labels: {namespace: bad, kind: radio, sensor: roof, data: real, severity: warning}
            exp_annotations:
              summary: The live radio roof stopped sending real data.
              action: Check that sensor's power, network and token.

  - name: a Redis outage fires one alert, and one replica that cannot use Redis fires none
    interval: 1m
    input_series:
      - {series: 'radioscape_redis_up{namespace="bad", service="ingest", pod="a"}', values: 1 0x20 1x10}
      - {series: 'radioscape_redis_up{namespace="bad", service="mapper", pod="b"}', values: 1 0x20 1x10}
      - {series: 'radioscape_serving{namespace="bad", service="ingest", pod="a"}', values: 1 0x20 1x10}
      - {series: 'radioscape_serving{namespace="bad", service="mapper", pod="b"}', values: 1 0x21 1x9}
      - {series: 'radioscape_backlog_age_seconds{namespace="bad", queue="scans"}', values: 20x21 1200 0x9}
      - {series: 'radioscape_sensor_lost{namespace="bad", kind="radio", sensor="roof", data="real"}', values: 1x22 stale}
      - {series: 'radioscape_dead_nodes{namespace="bad"}', values: 1x21 0x10}
      - {series: 'radioscape_schedule_age_seconds{namespace="bad"}', values: 0+60x21 0x10}
      - {series: 'radioscape_redis_up{namespace="good", service="ingest", pod="a"}', values: 0x30}
      - {series: 'radioscape_redis_up{namespace="good", service="ingest", pod="b"}', values: 1x30}
    promql_expr_test:
      - expr: group without (alertstate, severity) (last_over_time(ALERTS{alertstate="firing"}[30m]))
        eval_time: 30m
        exp_samples: [{labels: '{alertname="RadioscapeRedisUnavailable", namespace="bad"}', value: 1}]

  - name: a persistently dead node fires
    interval: 1m
    input_series:
      - {series: 'radioscape_dead_nodes{namespace="bad", pod="a"}', values: 0x10}
      - {series: 'radioscape_dead_nodes{namespace="bad", pod="b"}', values: 1x10}
      - {series: 'radioscape_dead_nodes{namespace="good", pod="a"}', values: 1 1 1 0 1 1 1 0}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - {expr: *fired, eval_time: 6m, exp_samples: [{labels: '{alertname="RadioscapeNodeDead", namespace="bad"}', value: 1}]}

  - name: a stale schedule fires, but a leader failover does not
    interval: 1m
    input_series:
      - {series: 'radioscape_schedule_age_seconds{namespace="bad", pod="a"}', values: 0+60x5}
      - {series: 'radioscape_schedule_age_seconds{namespace="good", pod="a"}', values: 2 2 2 6 2}
      - {series: 'radioscape_schedule_age_seconds{namespace="good", pod="b"}', values: 2 2 2 6 2}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *fired
        eval_time: 3m
        exp_samples: [{labels: '{alertname="RadioscapeScheduleStale", namespace="bad"}', value: 1}]
