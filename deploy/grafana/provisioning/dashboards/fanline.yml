apiVersion: 1
providers:
  - name: fanline
    type: file
    options:
      path: /etc/fanline/dashboards
