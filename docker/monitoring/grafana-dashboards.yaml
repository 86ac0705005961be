apiVersion: 1
providers:
  - name: radioscape
    folder: Radioscape
    type: file
    options: {path: /etc/radioscape/dashboards}
