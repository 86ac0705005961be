{{/* For the services' pods. */}}
{{- define "radioscape.scrapeAnnotations" -}}
{{- if .Values.monitoring.annotations -}}
prometheus.io/scrape: "true"
prometheus.io/port: {{ (include "radioscape.ports" . | fromYaml).metrics | quote }}
{{- end -}}
{{- end -}}

{{/* Takes (list $ COMPONENT PORT PEERS): its Service, and a policy that admits those peers. No peers is any pod. */}}
{{- define "radioscape.monitoring.access" -}}
{{- $component := slice . 0 2 -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "radioscape.metadata" $component | nindent 2 }}
spec:
  selector:
    {{- include "radioscape.selectorLabels" $component | nindent 4 }}
  ports:
    - {name: http, port: {{ index . 2 }}, targetPort: http}
{{- if (first .).Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "radioscape.metadata" $component | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "radioscape.selectorLabels" $component | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ index . 2 }}}]
      from: {{ last . | default (list (dict "namespaceSelector" dict)) | toJson }}
{{- end }}
{{- end -}}

{{/* Takes (list $ COMPONENT): a NetworkPolicy peer. Read it with fromYaml. */}}
{{- define "radioscape.monitoring.peer" -}}
podSelector:
  matchLabels:
    {{- include "radioscape.selectorLabels" . | nindent 4 }}
{{- end -}}

{{- define "radioscape.prometheus.config" -}}
global:
  scrape_interval: {{ .Values.monitoring.interval }}
  evaluation_interval: {{ .Values.monitoring.interval }}
rule_files: [alerts.yaml]
{{- with .Values.monitoring.stack.prometheus.alertmanagers }}
alerting:
  alertmanagers:
    - static_configs: [{targets: {{ toJson . }}}]
{{- end }}
scrape_configs:
  - job_name: radioscape
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [{{ .Release.Namespace | quote }}]}
        selectors:
          - {role: pod, label: "app.kubernetes.io/name=radioscape,app.kubernetes.io/instance={{ .Release.Name }}"}
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name, __meta_kubernetes_pod_phase]
        regex: metrics;Running
        action: keep
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
{{- end -}}

{{- define "radioscape.grafana.config" -}}
datasources.yaml: |
  apiVersion: 1
  datasources:
    - name: Prometheus
      uid: prometheus
      type: prometheus
      access: proxy
      url: http://{{ include "radioscape.host" (list . "prometheus") }}:9090
      isDefault: true
      jsonData: {timeInterval: {{ .Values.monitoring.interval }}}
dashboards.yaml: |
  apiVersion: 1
  providers:
    - {name: radioscape, type: file, options: {path: /etc/grafana/dashboards}}
{{- end -}}

{{/* Takes its path: the component of a dashboard's ConfigMap. */}}
{{- define "radioscape.dashboard" -}}
{{ . | base | trimSuffix ".json" | replace "radioscape" "dashboard" }}
{{- end -}}
