{{- if not .Values.redis.externalUrl }}
{{- $redis := .Values.redis }}
{{- $port := (include "radioscape.ports" . | fromYaml).redis }}
{{- $secrets := include "radioscape.secrets" . | fromYaml }}
{{- $selector := include "radioscape.selectorLabels" (list . "redis") }}
apiVersion: v1
kind: Service
metadata:
  {{- include "radioscape.metadata" (list . "redis") | nindent 2 }}
spec:
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: redis, port: {{ $port }}, targetPort: redis}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "radioscape.metadata" (list . "redis") | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "radioscape.fullname" . }}-redis
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      # No version here, so that a new release of the services does not restart Redis.
      labels:
        {{- $selector | nindent 8 }}
    spec:
      {{- include "radioscape.podBasics" (list . $redis) | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: redis
          {{- include "radioscape.image" (list . $redis.image) | nindent 10 }}
          command: [redis-server]
          {{- $options := dict "dir" "/data" "save" "" "appendonly" "yes" "appendfsync" $redis.appendfsync "auto-aof-rewrite-min-size" "256mb" "rdbcompression" "no" "maxmemory" $redis.maxmemory "maxmemory-policy" "noeviction" "requirepass" "$(REDISCLI_AUTH)" }}
          {{- $client := "redis-cli" }}
          {{- if $secrets.redisTls }}
          {{- $_ := merge $options (dict "port" "0" "tls-port" $port "tls-cert-file" "/tls/tls.crt" "tls-key-file" "/tls/tls.key" "tls-auth-clients" "no") }}
          {{- $client = "redis-cli --tls --cacert /tls/ca.crt" }}
          {{- end }}
          args:
            {{- range $option, $value := $options }}
            - --{{ $option }}
            - {{ quote $value }}
            {{- end }}
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: {{ quote $secrets.redis }}, key: password}
          ports:
            - {name: redis, containerPort: {{ $port }}}
          # It answers while it loads its log, but not with PONG.
          readinessProbe:
            exec:
              command: [sh, -c, "{{ $client }} ping | grep -q PONG"]
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [sh, -c, "{{ $client }} ping | grep -qE 'PONG|LOADING'"]
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            {{- include "radioscape.containerSecurity" . | nindent 12 }}
          resources: {{ toJson $redis.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- if $secrets.redisTls }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      {{- if or $secrets.redisTls (not $redis.persistence.enabled) }}
      volumes:
        {{- with $secrets.redisTls }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- if not $redis.persistence.enabled }}
        - {name: data, emptyDir: {}}
        {{- end }}
      {{- end }}
  {{- if $redis.persistence.enabled }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $redis.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $redis.persistence.size }}}
  {{- end }}
{{- end }}
