# For `promtool test rules`. Each alert has a series that must fire it, and one that must not.
rule_files: [../../../examples/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'gpuprof_hang_waiting_for{run="r", rank="3", reason="stopped"}', values: "_x29 1 1"}
      - {series: 'gpuprof_gpu_memory_errors_total{run="r", rank="1", kind="uncorrected"}', values: "0x25 1x5"}
      - {series: 'gpuprof_gpu_memory_errors_total{run="r", rank="2", kind="corrected"}', values: "0+1x30"}
      - {series: 'gpuprof_gpu_throttled_seconds_total{run="r", rank="3", reason="heat"}', values: "0+30x30"}
      - {series: 'gpuprof_gpu_throttled_seconds_total{run="r", rank="2", reason="power_cap"}', values: "0+60x30"}
      - {series: 'gpuprof_rank_lateness_seconds_total{run="r", rank="5"}', values: "0+12x30"}
      - {series: 'gpuprof_rank_compared_seconds_total{run="r", rank="5"}', values: "0+60x30"}
      - {series: 'gpuprof_rank_lateness_seconds_total{run="r", rank="6"}', values: "0+1x30"}
      - {series: 'gpuprof_rank_compared_seconds_total{run="r", rank="6"}', values: "0+60x30"}
      - {series: 'gpuprof_stall_seconds_total{run="r", cause="gc"}', values: "0+6x30"}
      - {series: 'gpuprof_stall_seconds_total{run="r", cause="compile"}', values: "0+1x30"}
      - {series: 'gpuprof_stall_seconds_total{run="r", cause="prefill"}', values: "0+20x30"}
      - {series: 'gpuprof_request_seconds_total{run="r", part="queued"}', values: "0+300x30"}
      - {series: 'gpuprof_request_seconds_total{run="r", part="decode"}', values: "0+100x30"}
      - {series: 'gpuprof_request_seconds_total{run="calm", part="queued"}', values: "0+10x30"}
      - {series: 'gpuprof_request_seconds_total{run="calm", part="decode"}', values: "0+100x30"}
      - {series: 'gpuprof_refresh_timestamp_seconds{run="r"}', values: "60x30"}
      - {series: 'gpuprof_live{run="r"}', values: "1x30"}
      - {series: 'gpuprof_refresh_timestamp_seconds{run="ended"}', values: "60x30"}
      - {series: 'gpuprof_live{run="ended"}', values: "0x30"}
      - {series: 'gpuprof_refresh_timestamp_seconds{run="calm"}', values: "0+60x30"}
      - {series: 'gpuprof_live{run="calm"}', values: "1x30"}
      - {series: 'gpuprof_lost_steps_total{run="r"}', values: "0+9x30"}
      - {series: 'gpuprof_lost_steps_total{run="calm"}', values: "9x30"}
    alert_rule_test:
      - {alertname: ServerHangs, eval_time: 20m, exp_alerts: []}
      - alertname: ServerHangs
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: page, run: r, rank: "3", reason: stopped}
            exp_annotations: {summary: The ranks wait for rank 3 (stopped), description: gpuprof status r}
      - alertname: GpuMemoryErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: page, run: r, rank: "1", kind: uncorrected}
            exp_annotations: {summary: The GPU of rank 1 has uncorrected memory errors}
      - alertname: GpuThrottled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, run: r, rank: "3", reason: heat}
            exp_annotations: {summary: The GPU of rank 3 is throttled (heat)}
      - alertname: RankIsLate
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, run: r, rank: "5"}
            exp_annotations: {summary: Its peers wait for rank 5, description: gpuprof ranks r --last 10m}
      - alertname: TimeLostToStalls
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, run: r, cause: gc}
            exp_annotations: {summary: Over 5% of the time is lost to stalls (gc), description: gpuprof report r --last 20m}
      - alertname: RequestsQueue
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, run: r}
            exp_annotations:
              summary: Requests spend most of their time waiting for room
              description: gpuprof requests r --last 20m
      - alertname: GpuprofIsSilent
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, run: r}
            exp_annotations: {summary: "These metrics are stale: the launcher or gpuprof watch has died"}
      - alertname: GpuprofLosesSteps
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: info, run: r}
            exp_annotations: {summary: "Steps were overwritten before they were counted: raise --step-log-size"}
