{{- $wanted := dict }}
{{- if not .Values.auth.existingSecret }}
{{- $_ := set $wanted "auth" (list "admin-token" "write-token" "read-token") }}
{{- end }}
{{- if not (or .Values.redis.existingSecret .Values.redis.externalUrl) }}
{{- $_ := set $wanted "redis" (list "password") }}
{{- end }}
{{- if and .Values.monitoring.stack.enabled (not .Values.monitoring.stack.grafana.existingSecret) }}
{{- $_ := set $wanted "grafana" (list "admin-password") }}
{{- end }}
{{- range $suffix, $keys := $wanted }}
{{- $stored := include "radioscape.storedSecret" (list $ $suffix) | fromYaml }}
{{- include "radioscape.secretHead" (list $ $suffix) }}
data:
  {{- range $keys }}
  {{ . }}: {{ dig "data" . "" $stored | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
