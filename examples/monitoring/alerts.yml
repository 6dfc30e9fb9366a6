# Prometheus alert rules for gpuprof's metrics. docs/metrics.md explains the series.
groups:
  - name: gpuprof
    rules:
      - alert: ServerHangs
        expr: gpuprof_hang_waiting_for == 1
        labels: {severity: page}
        annotations:
          summary: "The ranks wait for rank {{ $labels.rank }} ({{ $labels.reason }})"
          description: "gpuprof status {{ $labels.run }}"

      - alert: GpuMemoryErrors
        expr: increase(gpuprof_gpu_memory_errors_total{kind="uncorrected"}[10m]) > 0
        labels: {severity: page}
        annotations:
          summary: "The GPU of rank {{ $labels.rank }} has uncorrected memory errors"

      # A sound GPU under load is often at its power cap, so that reason is left out.
      - alert: GpuThrottled
        expr: rate(gpuprof_gpu_throttled_seconds_total{reason=~"heat|power_brake|hardware"}[5m]) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The GPU of rank {{ $labels.rank }} is throttled ({{ $labels.reason }})"

      - alert: RankIsLate
        expr: rate(gpuprof_rank_lateness_seconds_total[10m]) / rate(gpuprof_rank_compared_seconds_total[10m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Its peers wait for rank {{ $labels.rank }}"
          description: "gpuprof ranks {{ $labels.run }} --last 10m"

      - alert: TimeLostToStalls
        expr: rate(gpuprof_stall_seconds_total{cause!~"prefill|capture"}[10m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the time is lost to stalls ({{ $labels.cause }})"
          description: "gpuprof report {{ $labels.run }} --last 20m"

      - alert: RequestsQueue
        expr: >
          sum without (part) (rate(gpuprof_request_seconds_total{part=~"queued|preempted"}[10m]))
          / sum without (part) (rate(gpuprof_request_seconds_total[10m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests spend most of their time waiting for room"
          description: "gpuprof requests {{ $labels.run }} --last 20m"

      # node_exporter goes on serving a file that nobody refreshes.
      - alert: GpuprofIsSilent
        expr: (time() - gpuprof_refresh_timestamp_seconds > 300) and (gpuprof_live == 1)
        labels: {severity: warning}
        annotations:
          summary: "These metrics are stale: the launcher or gpuprof watch has died"

      - alert: GpuprofLosesSteps
        expr: increase(gpuprof_lost_steps_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: "Steps were overwritten before they were counted: raise --step-log-size"
