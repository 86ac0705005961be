{{- if .Values.monitoring.stack.enabled }}
{{- $values := .Values.monitoring.stack.grafana }}
{{- $component := list . "grafana" }}
{{- $name := printf "%s-grafana" (include "radioscape.fullname" .) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "radioscape.metadata" $component | nindent 2 }}
data:
  {{- include "radioscape.grafana.config" . | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "radioscape.metadata" $component | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "radioscape.selectorLabels" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "radioscape.labels" $component | nindent 8 }}
      annotations:
        checksum/config: {{ include "radioscape.grafana.config" . | sha256sum }}
    spec:
      {{- include "radioscape.podBasics" (list . $values) | nindent 6 }}
      containers:
        - name: grafana
          {{- include "radioscape.image" (list . $values.image) | nindent 10 }}
          env:
            - name: GF_SECURITY_ADMIN_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ $values.existingSecret | default $name | quote }}, key: admin-password}
            - {name: GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH, value: /etc/grafana/dashboards/radioscape-health.json}
            - {name: GF_ANALYTICS_REPORTING_ENABLED, value: "false"}
            - {name: GF_ANALYTICS_CHECK_FOR_UPDATES, value: "false"}
            - {name: GF_PLUGINS_PREINSTALL_DISABLED, value: "true"}
          ports: [{name: http, containerPort: 3000}]
          readinessProbe: {httpGet: {path: /api/health, port: http}, periodSeconds: 5}
          resources: {{ toJson $values.resources }}
          securityContext:
            {{- include "radioscape.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: provisioning, mountPath: /etc/grafana/provisioning, readOnly: true}
            - {name: dashboards, mountPath: /etc/grafana/dashboards, readOnly: true}
            - {name: data, mountPath: /var/lib/grafana}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: provisioning
          configMap:
            name: {{ $name }}
            items:
              - {key: datasources.yaml, path: datasources/datasources.yaml}
              - {key: dashboards.yaml, path: dashboards/dashboards.yaml}
        - name: dashboards
          projected:
            sources:
              {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
              - configMap: {name: {{ include "radioscape.fullname" $ }}-{{ include "radioscape.dashboard" $path }}}
              {{- end }}
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
{{ include "radioscape.monitoring.access" (list . "grafana" 3000 list) }}
{{- end }}
