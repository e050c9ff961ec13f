# promtool test rules alerts.test.yml
# Each alert is silent for ten healthy minutes, and firing well after its fault began.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="shardgate", instance="a"}', values: 1x9 0x80}
    alert_rule_test:
      - {alertname: ShardgateProcessDown, eval_time: 9m}
      - alertname: ShardgateProcessDown
        eval_time: 80m
        exp_alerts:
          - exp_labels: {job: shardgate, instance: a, severity: critical}
            exp_annotations:
              summary: "a does not answer."
              action: "Start it again. The other proxies and config nodes carry on meanwhile."

  - interval: 1m
    input_series:
      - {series: 'shardgate_backend_up{shard="s0"}', values: 1x9 0x80}
      - {series: 'shardgate_backend_up{shard=""}', values: 0x90}
    alert_rule_test:
      - {alertname: ShardgateShardDown, eval_time: 9m}
      - alertname: ShardgateShardDown
        eval_time: 80m
        exp_alerts:
          - exp_labels: {shard: s0, severity: critical}
            exp_annotations:
              summary: "Shard s0 has no reachable primary."
              action: "Bring its mongod or its majority back. `shardgate status` gives the error."

  - interval: 1m
    input_series:
      - {series: 'shardgate_request_errors_total{command="find"}', values: 0+1x9 20+20x80}
      - {series: 'shardgate_requests_total{command="find"}', values: 0+100x90}
    alert_rule_test:
      - {alertname: ShardgateRequestsFailing, eval_time: 9m}
      - alertname: ShardgateRequestsFailing
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "More than 5% of requests for data fail."
              action: "Find the command on the overview dashboard, and read the error in the application's log."

  - interval: 1m
    input_series:
      - {series: 'shardgate_request_duration_seconds_bucket{command="find", le="1"}', values: 0+100x9 990+90x80}
      - {series: 'shardgate_request_duration_seconds_bucket{command="find", le="2.5"}', values: 0+100x90}
      - {series: 'shardgate_request_duration_seconds_bucket{command="find", le="+Inf"}', values: 0+100x90}
    alert_rule_test:
      - {alertname: ShardgateSlowRequests, eval_time: 9m}
      - alertname: ShardgateSlowRequests
        eval_time: 80m
        exp_alerts:
          - exp_labels: {command: find, severity: warning}
            exp_annotations:
              summary: "More than 1% of find commands take over a second."
              action: "Look for \"slow request\" in the proxy's log, which names the collection and the shards."

  - interval: 1m
    input_series:
      - {series: 'shardgate_refused_total{limit="cursors"}', values: 0x9 1+1x80}
    alert_rule_test:
      - {alertname: ShardgateAtALimit, eval_time: 9m}
      - alertname: ShardgateAtALimit
        eval_time: 80m
        exp_alerts:
          - exp_labels: {limit: cursors, severity: warning}
            exp_annotations:
              summary: "A proxy is refusing clients at its limit on cursors."
              action: "Add a proxy, raise the limit, or find the client that leaks them."

  - interval: 1m
    input_series:
      - {series: 'shardgate_backend_waiting_requests{shard="s0"}', values: 0x9 7x80}
    alert_rule_test:
      - {alertname: ShardgatePoolExhausted, eval_time: 9m}
      - alertname: ShardgatePoolExhausted
        eval_time: 80m
        exp_alerts:
          - exp_labels: {shard: s0, severity: warning}
            exp_annotations:
              summary: "Requests keep waiting for a connection to shard s0."
              action: "Look for slow operations on that shard. If it has capacity to spare, enlarge the pool."

  - interval: 1m
    input_series:
      - {series: 'shardgate_config_leader{instance="a"}', values: 1x9 0x80}
    alert_rule_test:
      - {alertname: ShardgateConfigStoreHasNoLeader, eval_time: 9m}
      - alertname: ShardgateConfigStoreHasNoLeader
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The config store has no leader. Traffic goes on, but no proxy can start."
              action: "Start a majority of the config nodes, and don't restart the proxies until then."

  - interval: 1m
    input_series:
      - {series: 'shardgate_config_replication_lag_entries', values: 1x9 500x80}
    alert_rule_test:
      - {alertname: ShardgateConfigNodeBehind, eval_time: 9m}
      - alertname: ShardgateConfigNodeBehind
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "A config node is far behind the leader."
              action: "Run `shardgate config nodes`, then restart or replace that node."

  - interval: 1m
    input_series:
      - {series: 'shardgate_config_members_silent', values: 0x9 1x80}
    alert_rule_test:
      - {alertname: ShardgateMemberSilent, eval_time: 9m}
      - alertname: ShardgateMemberSilent
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "A proxy or migrator is neither heard from nor fenced, so moves and DDL wait."
              action: "`shardgate status` names it. Resume it, reconnect it or kill it."

  - interval: 1m
    input_series:
      - {series: 'shardgate_build_info{role="proxy"}', values: 1x90}
      - {series: 'shardgate_migrator_active', values: 1x9 stale}
    alert_rule_test:
      - {alertname: ShardgateNoActiveMigrator, eval_time: 9m}
      - alertname: ShardgateNoActiveMigrator
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "No migrator is active, so moves and DDL wait."
              action: "Start `shardgate migrator`. If one runs, `shardgate status` says what it waits for."

  - interval: 1m
    input_series:
      - {series: 'shardgate_move_blockers', values: 0x9 1x80}
    alert_rule_test:
      - {alertname: ShardgateMovesBlocked, eval_time: 9m}
      - alertname: ShardgateMovesBlocked
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Something has held up moves for ten minutes."
              action: "`shardgate status` says what, under \"Needs attention\"."

  - interval: 1m
    input_series:
      - {series: 'shardgate_moves_total{outcome="failed"}', values: 0x9 1+1x80}
    alert_rule_test:
      - {alertname: ShardgateMovesFailing, eval_time: 9m}
      - alertname: ShardgateMovesFailing
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Moves keep failing."
              action: "Read the reason in config.changelog."

  - interval: 1m
    input_series:
      - {series: 'shardgate_stranded_ranges', values: 0x9 1x80}
    alert_rule_test:
      - {alertname: ShardgateStrandedDocuments, eval_time: 9m}
      - alertname: ShardgateStrandedDocuments
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "Documents written past the proxy are hidden from clients."
              action: "Point the application that `shardgate status` names at a proxy, then run `shardgate check --repair`."

  - interval: 1m
    input_series:
      - {series: 'shardgate_load_findings{kind="hotKey"}', values: 0x9 1x80}
    alert_rule_test:
      - {alertname: ShardgateHotSpot, eval_time: 9m}
      - alertname: ShardgateHotSpot
        eval_time: 80m
        exp_alerts:
          - exp_labels: {kind: hotKey, severity: info}
            exp_annotations:
              summary: "A shard key puts load where no move can spread it (hotKey)."
              action: "`shardgate status` names the collection and the remedy."

  - interval: 1m
    input_series:
      - {series: 'shardgate_jumbo_chunks', values: 0x9 1x80}
    alert_rule_test:
      - {alertname: ShardgateJumboChunks, eval_time: 9m}
      - alertname: ShardgateJumboChunks
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: "One shard key value has outgrown a chunk."
              action: "Add a field to the key with refineCollectionShardKey."
