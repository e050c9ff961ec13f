apiVersion: 1

providers:
  - name: shardgate
    folder: Shardgate
    type: file
    options:
      path: /var/lib/grafana/dashboards
