{{- range $name, $service := include "radioscape.services" . | fromYaml }}
{{- $scaling := $service.autoscaling }}
{{- $target := dict "apiVersion" "apps/v1" "kind" "Deployment" "name" (printf "%s-%s" (include "radioscape.fullname" $) $name) }}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" $scaling.scaleDownAfterSeconds) }}
{{- $replicas := max 1 $service.replicas }}
{{- $minReplicas := $scaling.minReplicas | default (min $replicas ($scaling.maxReplicas | default $replicas)) | int }}
{{- $maxReplicas := $scaling.maxReplicas | default (max 3 $replicas) | int }}
{{- if gt $minReplicas $maxReplicas }}
{{- fail (printf "services.%s.autoscaling.minReplicas is above maxReplicas" $name) }}
{{- end }}
{{- if eq $scaling.mode "cpu" }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "radioscape.metadata" (list $ $name) | nindent 2 }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicas: {{ $minReplicas }}
  maxReplicas: {{ $maxReplicas }}
  behavior: {{ toJson $behavior }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $scaling.cpuPercent }}}
{{- else if eq $scaling.mode "keda" }}
{{- $queues := join "|" $scaling.queues | required (printf "mode keda needs services.%s.autoscaling.queues" $name) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "radioscape.metadata" (list $ $name) | nindent 2 }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicaCount: {{ $minReplicas }}
  maxReplicaCount: {{ $maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toJson $behavior }}
  triggers:
    # Unread messages: pending ones stay at one a worker under any backlog. Every replica reports the same figure.
    - type: prometheus
      metadata:
        serverAddress: {{ required "mode keda needs keda.prometheusUrl" $.Values.keda.prometheusUrl | quote }}
        query: sum(max by (queue) (radioscape_backlog_messages{namespace="{{ $.Release.Namespace }}",pod=~"{{ $target.name }}-.*",queue=~"{{ $queues }}"}))
        threshold: {{ int $scaling.backlogMessages | quote }}
        {{- with $.Values.keda.authModes }}
        authModes: {{ join "," . | quote }}
        {{- end }}
      {{- if or $.Values.keda.authModes $.Values.keda.authenticationRef }}
      {{- $_ := required "keda.authModes and keda.authenticationRef need keda.authenticationRef.name" ($.Values.keda.authenticationRef).name }}
      authenticationRef: {{ toJson $.Values.keda.authenticationRef }}
      {{- end }}
{{- end }}
{{- end }}
