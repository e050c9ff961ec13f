groups:
  - name: shardgate
    rules:
      - alert: ShardgateProcessDown
        expr: up{job="shardgate"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          action: "Start it again. The other proxies and config nodes carry on meanwhile."

      - alert: ShardgateShardDown
        expr: min by (shard) (shardgate_backend_up{shard!=""}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} has no reachable primary."
          action: "Bring its mongod or its majority back. `shardgate status` gives the error."

      - alert: ShardgateRequestsFailing
        expr: sum(rate(shardgate_request_errors_total{command!="other"}[5m])) > 0.05 * sum(rate(shardgate_requests_total{command!="other"}[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "More than 5% of requests for data fail."
          action: "Find the command on the overview dashboard, and read the error in the application's log."

      - alert: ShardgateSlowRequests
        expr: histogram_quantile(0.99, sum by (le, command) (rate(shardgate_request_duration_seconds_bucket{command=~"find|insert|update|delete|findAndModify"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than 1% of {{ $labels.command }} commands take over a second."
          action: "Look for \"slow request\" in the proxy's log, which names the collection and the shards."

      - alert: ShardgateAtALimit
        expr: sum by (limit) (rate(shardgate_refused_total[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A proxy is refusing clients at its limit on {{ $labels.limit }}."
          action: "Add a proxy, raise the limit, or find the client that leaks them."

      - alert: ShardgatePoolExhausted
        expr: sum by (shard) (shardgate_backend_waiting_requests{shard!=""}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests keep waiting for a connection to shard {{ $labels.shard }}."
          action: "Look for slow operations on that shard. If it has capacity to spare, enlarge the pool."

      - alert: ShardgateConfigStoreHasNoLeader
        expr: max(shardgate_config_leader) == 0 or (count(shardgate_build_info) unless count(shardgate_config_leader))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The config store has no leader. Traffic goes on, but no proxy can start."
          action: "Start a majority of the config nodes, and don't restart the proxies until then."

      - alert: ShardgateConfigNodeBehind
        expr: max(shardgate_config_replication_lag_entries) > 100
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A config node is far behind the leader."
          action: "Run `shardgate config nodes`, then restart or replace that node."

      - alert: ShardgateMemberSilent
        expr: max(shardgate_config_members_silent) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A proxy or migrator is neither heard from nor fenced, so moves and DDL wait."
          action: "`shardgate status` names it. Resume it, reconnect it or kill it."

      - alert: ShardgateNoActiveMigrator
        expr: max(shardgate_migrator_active) == 0 or (count(shardgate_build_info) unless count(shardgate_migrator_active))
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "No migrator is active, so moves and DDL wait."
          action: "Start `shardgate migrator`. If one runs, `shardgate status` says what it waits for."

      - alert: ShardgateMovesBlocked
        expr: max(shardgate_move_blockers) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Something has held up moves for ten minutes."
          action: "`shardgate status` says what, under \"Needs attention\"."

      - alert: ShardgateMovesFailing
        expr: sum(increase(shardgate_moves_total{outcome="failed"}[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Moves keep failing."
          action: "Read the reason in config.changelog."

      - alert: ShardgateStrandedDocuments
        expr: max(shardgate_stranded_ranges) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Documents written past the proxy are hidden from clients."
          action: "Point the application that `shardgate status` names at a proxy, then run `shardgate check --repair`."

      - alert: ShardgateHotSpot
        expr: max by (kind) (shardgate_load_findings) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "A shard key puts load where no move can spread it ({{ $labels.kind }})."
          action: "`shardgate status` names the collection and the remedy."

      - alert: ShardgateJumboChunks
        expr: max(shardgate_jumbo_chunks) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "One shard key value has outgrown a chunk."
          action: "Add a field to the key with refineCollectionShardKey."
