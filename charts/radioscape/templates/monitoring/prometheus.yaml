{{- if .Values.monitoring.stack.enabled }}
{{- $values := .Values.monitoring.stack.prometheus }}
{{- $component := list . "prometheus" }}
{{- $name := printf "%s-prometheus" (include "radioscape.fullname" .) }}
{{- $files := dict "prometheus.yaml" (include "radioscape.prometheus.config" .) "alerts.yaml" (.Files.Get "rules/alerts.yaml") }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "radioscape.metadata" $component | nindent 2 }}
data:
  {{- toYaml $files | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "radioscape.metadata" $component | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "radioscape.metadata" $component | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "radioscape.metadata" $component | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "radioscape.metadata" $component | nindent 2 }}
spec:
  strategy: {type: Recreate} # two cannot share a volume
  selector:
    matchLabels:
      {{- include "radioscape.selectorLabels" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "radioscape.labels" $component | nindent 8 }}
      annotations:
        checksum/config: {{ toJson $files | sha256sum }}
    spec:
      {{- $basics := include "radioscape.podBasics" (list . $values) | fromYaml }}
      {{- set $basics "automountServiceAccountToken" true | toYaml | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        - name: prometheus
          {{- include "radioscape.image" (list . $values.image) | nindent 10 }}
          args:
            - --config.file=/etc/prometheus/prometheus.yaml
            - --storage.tsdb.path=/prometheus
            - --storage.tsdb.retention.time={{ $values.retention }}
            - --storage.tsdb.retention.size={{ $values.retentionSize }}
          ports: [{name: http, containerPort: 9090}]
          readinessProbe: {httpGet: {path: /-/ready, port: http}, periodSeconds: 5}
          livenessProbe: {httpGet: {path: /-/healthy, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{ toJson $values.resources }}
          securityContext:
            {{- include "radioscape.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/prometheus, readOnly: true}
            - {name: data, mountPath: /prometheus}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - name: data
          {{- if $values.existingClaim }}
          persistentVolumeClaim: {claimName: {{ $values.existingClaim | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
---
{{- $peers := .Values.networkPolicy.scrapers }}
{{- if $peers }}{{ $peers = append $peers (include "radioscape.monitoring.peer" (list . "grafana") | fromYaml) }}{{ end }}
{{ include "radioscape.monitoring.access" (list . "prometheus" 9090 $peers) }}
{{- end }}
