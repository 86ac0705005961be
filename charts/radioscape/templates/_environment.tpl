{{/* Takes (list $ SERVICE HAS_TORCHSERVE): a service's variables. */}}
{{- define "radioscape.serviceEnv" -}}
{{- $root := first . -}}
{{- $service := index . 1 -}}
{{- $ports := include "radioscape.ports" $root | fromYaml -}}
{{- $secrets := include "radioscape.secrets" $root | fromYaml -}}
{{- $ownRedis := printf "%s://%s:%v" (ternary "rediss" "redis" $root.Values.redis.tls.enabled) (include "radioscape.host" (list $root "redis")) $ports.redis -}}
{{- $redisUrl := $root.Values.redis.externalUrl | default $ownRedis -}}
{{- $settings := dict "HOST" "0.0.0.0" "PORT" $ports.grpc "HTTP_PORT" $ports.metrics "HEALTH_PORT" $ports.health "REDIS_URL" $redisUrl -}}
{{- if $secrets.tls -}}
{{- $_ := merge $settings (dict "TLS_CERT" "/etc/radioscape/tls/tls.crt" "TLS_KEY" "/etc/radioscape/tls/tls.key") -}}
{{- end -}}
{{- if $secrets.redisTls -}}
{{- $_ := set $settings "REDIS_CA" "/etc/radioscape/redis/ca.crt" -}}
{{- end -}}
{{- if last . -}}
{{- $_ := merge $settings (dict "TORCHSERVE_URL" "http://127.0.0.1:8080" "TORCHSERVE_KEY_FILE" "/etc/radioscape/sidecar/torchserve/key_file.json") -}}
{{- end -}}
{{ include "radioscape.clientEnv" $root }}
{{- include "radioscape.settingsEnv" (merge $settings $service.settings) }}
{{- range list "admin" "write" "read" }}
- name: RADIOSCAPE_{{ upper . }}_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ quote $secrets.auth }}, key: {{ . }}-token, optional: {{ ne . "admin" }}}
{{- end }}
{{- with $secrets.redis }}
- name: RADIOSCAPE_REDIS_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: password}
{{- end }}
{{- with $service.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Takes (list $ SERVICE): the console's variables. It calls with the browser's token, so it gets no secret. */}}
{{- define "radioscape.consoleEnv" -}}
{{- $service := last . -}}
{{- $ports := include "radioscape.ports" (first .) | fromYaml -}}
{{- $settings := dict "HOST" "0.0.0.0" "HTTP_PORT" $ports.metrics "HEALTH_PORT" $ports.health "CONSOLE_PORT" (include "radioscape.webContainerPort" $service) -}}
{{ include "radioscape.clientEnv" (first .) }}
{{- include "radioscape.settingsEnv" (merge $settings (pick $service.settings "LOG_LEVEL" "CONSOLE_HOSTS" "CONSOLE_UPLOAD_MB")) }}
{{- with $service.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Takes settings with no prefix. toJson, since a million would otherwise print as 1e+06. */}}
{{- define "radioscape.settingsEnv" -}}
{{- range $name, $value := . }}
- {name: RADIOSCAPE_{{ $name }}, value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}}
{{- end }}
{{- end -}}
