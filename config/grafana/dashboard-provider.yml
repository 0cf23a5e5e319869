apiVersion: 1
providers:
  - name: pgweir
    type: file
    options: {path: /etc/grafana/dashboards}
