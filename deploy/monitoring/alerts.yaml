# Prometheus alert rules. docs/guides/observability.md explains each metric and warning.
groups:
  - name: kvatlas
    rules:
      - alert: KvatlasWarning
        expr: max by (model, kind) (kvatlas_warning{kind!~"cannot_serve|capacity_lost|no_nodes"}) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Pool {{ $labels.model }} raises {{ $labels.kind }}"
          description: "`kvatlas status` gives the figures, the nodes and the remedy."

      - alert: KvatlasHitRateLow
        expr: >
          sum by (model) (rate(kvatlas_prompt_tokens_total{bucket=~"hit_.*"}[10m]))
            / sum by (model) (rate(kvatlas_prompt_tokens_total[10m])) < 0.6
          and sum by (model) (rate(kvatlas_placements_total[10m])) > 0.1
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "The hit rate of {{ $labels.model }} is {{ $value | humanizePercentage }}"
          description: "The target is 60%. `kvatlas status` shows where the misses went."

      # An exact index still loses a few hits to evictions between placement and prefill.
      - alert: KvatlasIndexErrorHigh
        expr: >
          sum by (model) (rate(kvatlas_prompt_tokens_total{bucket="index_error"}[10m]))
            / sum by (model) (rate(kvatlas_prompt_tokens_total{bucket=~"hit_.*|index_error"}[10m]))
            > 0.15
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Engines of {{ $labels.model }} miss {{ $value | humanizePercentage }} of the predicted hits"
          description: "Look for long queues, which let blocks be evicted before their prefill, and for lost events."

      - alert: KvatlasNodesOut
        expr: max by (model, state) (kvatlas_nodes{state=~"down|silent|stale|ejected"}) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Pool {{ $labels.model }} has {{ $value }} {{ $labels.state }} nodes"
          description: "`kvatlas status` names them and says why."

      - alert: KvatlasNoNodeTakesTraffic
        expr: >
          sum by (model) (kvatlas_nodes{state=~"ready|incomplete|syncing"}) == 0
            and sum by (model) (kvatlas_nodes{state!="silent"}) > 0
          or max by (model) (kvatlas_warning{kind="cannot_serve"}) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Pool {{ $labels.model }} has no node that is fit to serve"
          description: "`kvatlas status` says why."

      - alert: KvatlasNoNodeStarts
        expr: max by (model) (kvatlas_warning{kind="no_nodes"}) == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "Pool {{ $labels.model }} has requests, but no node has started"
          description: "Check its autoscaler, or retire it with `kvatlas pool forget`."

      - alert: KvatlasCapacityLost
        expr: max by (model) (kvatlas_warning{kind="capacity_lost"}) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Pool {{ $labels.model }} has lost a third of its nodes or more"
          description: "`kvatlas status` names them and says why."

      - alert: KvatlasRequestsRefused
        expr: >
          sum by (model) (rate(kvatlas_refused_placements_total[2m]))
            > sum by (model) (rate(kvatlas_placements_total[2m]))
              - sum by (model) (rate(kvatlas_engine_refusals_total[2m]))
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Pool {{ $labels.model }} refuses most of its requests"
          description: "The routers' errors give the cause."

      # A pool ends with its last node, and its other alerts with it.
      - alert: KvatlasPoolGone
        expr: sum by (model) (max_over_time(kvatlas_nodes[1h])) unless sum by (model) (kvatlas_nodes)
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "Pool {{ $labels.model }} had nodes within the last hour, and has none now"
          description: "Unless it was retired, check its agents and the servers."

      - alert: KvatlasQueriesFail
        expr: >
          sum(rate(kvatlas_query_failures_total[5m]))
            > 0.01 * sum(rate(kvatlas_query_duration_seconds_count{kind=~"place|overlap"}[5m]))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "More than 1% of queries fail"
          description: "The `code` label of kvatlas_query_failures_total gives the gRPC status."

      - alert: KvatlasIndexNearlyFull
        expr: kvatlas_index_bytes / kvatlas_index_limit_bytes > 0.85
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The index of {{ $labels.instance }} is at {{ $value | humanizePercentage }} of its limit"
          description: "Past it, nodes are refused. Raise --max-index-mib, or add servers and shards."

      - alert: KvatlasTokenFileBad
        expr: kvatlas_token_file_bad_line != 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.role }} token file of {{ $labels.instance }} has a fault"
          description: "Some of its tokens are refused. The server's log says what is wrong."

      - alert: KvatlasKeyFileBad
        expr: kvatlas_gateway_key_file_bad_line != 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The API key file of {{ $labels.instance }} has a fault"
          description: "Some of its keys are refused. The log of the gateway or picker says what is wrong."

      - alert: KvatlasAgentHasNoServer
        expr: kvatlas_agent_servers == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "No server answers the agent at {{ $labels.instance }}"
          description: "Its nodes get no credit for their caches. The agent's log gives the cause."

      - alert: KvatlasAgentStoreDown
        expr: kvatlas_agent_store_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The agent at {{ $labels.instance }} cannot write its store"
          description: "A restart would lose its mirror. Check the disk under --data-dir."

      - alert: KvatlasAgentLosesEvents
        expr: increase(kvatlas_agent_losses_total[30m]) > 2
        labels:
          severity: warning
        annotations:
          summary: "Node {{ $labels.node }} keeps losing events"
          description: "Each loss withdraws all its claims. Give the engine a replay endpoint, or a longer replay buffer."
