# yaml-language-server: $schema=pgweir.schema.json
# Try it with: pgweir check --config pgweir.yaml
listen: 127.0.0.1:6432
metrics: 127.0.0.1:9127
max_server_connections: auto
stats_users: [app]  # for `pgweir top`

defaults:
  pool_size: 5
  max_overflow: 10
  pool_recycle: 1h

databases:
  app:
    url: postgresql://app:${APP_PASSWORD}@db/app
  reports:
    url: postgresql://reports:${REPORTS_PASSWORD}@db/app
    pool_size: 2
    max_overflow: 0
    pool_timeout: 2m
    pool_pre_ping: true
