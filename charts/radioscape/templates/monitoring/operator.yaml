{{- $operator := .Values.monitoring.operator }}
{{- if $operator.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "radioscape.metadata" (list . "services") | nindent 2 }}
    {{- with $operator.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "radioscape.selectorLabels" (list . "") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      honorLabels: true # or the operator's `service` label would displace the metrics' own
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "radioscape.metadata" (list . "alerts") | nindent 2 }}
    {{- with $operator.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $rules := .Files.Get "rules/alerts.yaml" | replace `namespace=~".*"` (printf "namespace=%q" .Release.Namespace) }}
  {{- $rules | fromYaml | toYaml | nindent 2 }}
{{- end }}
