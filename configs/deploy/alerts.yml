# Prometheus alert rules. They expect the scrape job to be named callbridge.
groups:
  - name: callbridge
    rules:
      - alert: CallbridgeNodeDown
        expr: up{job="callbridge"} == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} does not answer"}
      - alert: CallbridgeNoNodes  # pods that are gone leave no target that could be down
        expr: absent(up{job="callbridge"})
        for: 1m
        labels: {severity: page}
        annotations: {summary: No node is being scraped}
      - alert: CallbridgeWorkerDown
        expr: callbridge_workers < callbridge_wanted_workers
        for: 2m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} lacks a worker; /health says which"}
      - alert: CallbridgeWorkerDied
        expr: increase(callbridge_worker_restarts_total[15m]) > 0
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} has replaced a worker; see its log"}
      - alert: CallbridgePeerUnreachable  # it lasts, so it is not a crash that is over
        expr: rate(callbridge_passed_requests_total{outcome="unreachable"}[5m]) > 0
        for: 15m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} cannot pass requests on; see fleet in /health"}
      - alert: CallbridgeModelDown
        expr: callbridge_model_up == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.model }} is being skipped; /health says why"}
      - alert: CallbridgeCallsFailing
        expr: >
          sum(rate(callbridge_calls_total{reason=~"model_failed|internal_error|no_stream|line_.*"}[10m]))
          / sum(rate(callbridge_calls_total[10m])) > 0.05
        for: 5m
        labels: {severity: page}
        annotations: {summary: More than one call in twenty ends in a fault}
      - alert: CallbridgeCallersTurnedAway
        expr: increase(callbridge_refused_calls_total{why=~"full|overloaded|models_full"}[5m]) > 0
        labels: {severity: page}
        annotations: {summary: "Callers get a busy signal or the overflow number: {{ $labels.why }}"}
      - alert: CallbridgeDialsFailing
        expr: callbridge_dial_failures_in_a_row >= 3
        labels: {severity: page}
        annotations: {summary: "Dials fail one after another on {{ $labels.instance }}; see end_detail"}
      - alert: CallbridgeDialsExpiring
        expr: sum(increase(callbridge_expired_dials_total[10m])) > 0
        labels: {severity: ticket}
        annotations: {summary: Dials have expired in the queue before they could be placed}
      - alert: CallbridgeNearlyFull
        expr: sum(callbridge_live_calls) / sum(callbridge_max_calls) > 0.9
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: Nine tenths of the lines are in use}
      - alert: CallbridgeLoopLag
        expr: callbridge_loop_lag_seconds > 0.02
        for: 2m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} is short of CPU"}
      - alert: CallbridgeSlowReplies
        expr: histogram_quantile(0.9, sum by (le) (rate(callbridge_reply_delay_seconds_bucket[10m]))) > 3
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: One answer in ten takes more than 3 s}
      - alert: CallbridgeChoppyAudio
        expr: sum(rate(callbridge_underruns_total[10m])) / sum(rate(callbridge_reply_delay_seconds_count[10m])) > 0.1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: Replies run dry because audio comes too slowly}
