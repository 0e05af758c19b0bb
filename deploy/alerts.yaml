# Prometheus rules for Batchmill. docs/monitoring.md says what to do for each alert.
# Every service on a queue reports the queue's series, and an upgrade runs two services at once:
# take `max` of those, and `sum` of replicas. A namespace is taken to hold one queue.
groups:
  - name: batchmill
    rules:
      - alert: BatchmillDown
        expr: |
          max by (namespace) (max_over_time(ray_batchmill_queue_up[1h]))
            unless max by (namespace) (ray_batchmill_queue_up)
          or absent_over_time(ray_batchmill_queue_up[1h])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Batchmill router reports metrics.
      - alert: BatchmillQueueUnreachable
        expr: min by (namespace) (ray_batchmill_queue_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The router cannot read Redis. No rows run, and the replicas keep their GPUs.
      - alert: BatchmillModelFailsToLoad
        expr: |
          sum by (namespace, model) (ray_batchmill_replicas{state="failed"}) > 0
          and sum by (namespace, model) (ray_batchmill_replicas{state="ready"}) == 0
          and sum by (namespace, model) (ray_batchmill_replicas_wanted) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has failed to load, and has no ready replica."
      - alert: BatchmillStalled
        expr: |
          max by (namespace, model) (ray_batchmill_backlog_rows) > 0
          unless max by (namespace, model) (increase(ray_batchmill_rows_total[10m])) > 0
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has {{ $value }} rows waiting, and finishes none."
      - alert: BatchmillShortOfGpus
        expr: |
          sum by (namespace, model) (ray_batchmill_replicas_wanted)
            - sum by (namespace, model) (ray_batchmill_replicas{state=~"ready|loading"}) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replicas of {{ $labels.model }} have no node to run on."
      - alert: BatchmillBacklogOld
        expr: max by (namespace, model) (ray_batchmill_oldest_row_age_seconds) > 12 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A row for {{ $labels.model }} has waited {{ $value | humanizeDuration }}."
      - alert: BatchmillRowsFailing
        expr: |
          max by (namespace, model) (rate(ray_batchmill_rows_total{outcome="failed"}[15m]))
            / sum by (namespace, model) (
              max by (namespace, model, outcome) (rate(ray_batchmill_rows_total[15m]))
            ) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the rows for {{ $labels.model }} fail."
      - alert: BatchmillRowsFlagged
        expr: |
          max by (namespace, model, flag) (rate(ray_batchmill_flags_total[15m]))
            / ignoring (flag) group_left
            max by (namespace, model) (rate(ray_batchmill_rows_total{outcome="succeeded"}[15m]))
            > 0.2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the rows for {{ $labels.model }} have the flag
            {{ $labels.flag }}.
      - alert: BatchmillRowsQuarantined
        expr: max by (namespace, model) (increase(ray_batchmill_quarantines_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Rows have killed or hung the engine of {{ $labels.model }}."
      - alert: BatchmillLeasesExpiring
        expr: max by (namespace) (increase(ray_batchmill_lease_expiries_total[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Replicas keep falling silent while they hold rows.
