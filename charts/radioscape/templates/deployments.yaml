{{- $ports := include "radioscape.ports" . | fromYaml }}
{{- $secrets := include "radioscape.secrets" . | fromYaml }}
{{- range $name, $service := include "radioscape.services" . | fromYaml }}
{{- $hasTorchserve := and $.Values.torchserve.enabled (eq $name "classifier") }}
{{- $isConsole := eq $name "console" }}
{{- $redisTls := and (not $isConsole) $secrets.redisTls }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "radioscape.metadata" (list $ $name) | nindent 2 }}
spec:
  {{- if eq $service.autoscaling.mode "none" }}
  replicas: {{ $service.replicas }}
  {{- end }}
  strategy:
    {{- if eq $name "classifier-gpu" }}
    # A surge pod would stay pending in a cluster with no spare GPU.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels:
      {{- include "radioscape.selectorLabels" (list $ $name) | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "radioscape.labels" (list $ $name) | nindent 8 }}
        radioscape/role: {{ ternary "client" "service" $isConsole }}
      annotations:
        {{- $annotations := include "radioscape.scrapeAnnotations" $ | fromYaml }}
        {{- $_ := set $annotations "checksum/certificate-hosts" (include "radioscape.certificateHosts" $ | sha256sum) }}
        {{- mergeOverwrite $annotations $service.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "radioscape.podBasics" (list $ $service) | nindent 6 }}
      {{- with $service.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add 20 (dig "DRAIN_S" 10 $service.settings | float64 | ceil | int) }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "radioscape.selectorLabels" (list $ $name) | nindent 14 }}
      {{- if $hasTorchserve }}
      initContainers:
        {{- include "radioscape.torchserve" $ | nindent 8 }}
      {{- end }}
      containers:
        - name: {{ $name }}
          {{- include "radioscape.projectImage" (list $ $service.image) | nindent 10 }}
          args: [serve, {{ trimSuffix "-gpu" $name }}]
          env:
            {{- if $isConsole }}
            {{- include "radioscape.consoleEnv" (list $ $service) | nindent 12 }}
            {{- else }}
            {{- include "radioscape.serviceEnv" (list $ $service $hasTorchserve) | nindent 12 }}
            {{- end }}
          ports:
            {{- range ternary (list "metrics" "health") (list "grpc" "metrics" "health") $isConsole }}
            - {name: {{ . }}, containerPort: {{ get $ports . }}}
            {{- end }}
            {{- if $service.webPort }}
            - {name: web, containerPort: {{ include "radioscape.webContainerPort" $service }}}
            {{- end }}
          startupProbe:
            grpc: {port: {{ $ports.health }}, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          livenessProbe:
            grpc: {port: {{ $ports.health }}, service: liveness}
            timeoutSeconds: 5
            failureThreshold: 6
          # It passes in a Redis outage, or DNS would drop every pod and no client could learn the cause.
          readinessProbe:
            grpc: {port: {{ $ports.health }}, service: routing}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 5
          lifecycle:
            # Lets DNS drop this address before callers are sent to look again.
            preStop:
              sleep: {seconds: 5}
          securityContext:
            {{- include "radioscape.containerSecurity" $ | nindent 12 }}
          resources: {{ toJson $service.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $secrets.tls }}
            - {name: tls, mountPath: /etc/radioscape/tls, readOnly: true}
            {{- end }}
            {{- if $redisTls }}
            - {name: redis-ca, mountPath: /etc/radioscape/redis, readOnly: true}
            {{- end }}
            {{- if $hasTorchserve }}
            - {name: torchserve, mountPath: /etc/radioscape/sidecar, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with $secrets.tls }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            {{- /* The console needs the private key only as a client certificate, for mutual TLS. */}}
            {{- if and $isConsole (not $service.settings.TLS_CLIENT_CA) }}
            items: [{key: ca.crt, path: ca.crt}]
            {{- end }}
        {{- end }}
        {{- with $redisTls }}
        - name: redis-ca
          secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
        {{- end }}
        {{- if $hasTorchserve }}
        - {name: torchserve, emptyDir: {}}
        {{- end }}
{{- end }}
