# The --metrics address of every config node, proxy and migrator. Prometheus rereads this file.
- targets: ["127.0.0.1:9217"]
