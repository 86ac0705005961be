{{/* Takes (list $ SUFFIX EXISTING_NAME). */}}
{{- define "radioscape.secretName" -}}
{{ last . | default (printf "%s-%s" (include "radioscape.fullname" (first .)) (index . 1)) }}
{{- end -}}

{{/* Secrets' names by purpose; one that is not used is absent. Read it with fromYaml. */}}
{{- define "radioscape.secrets" -}}
{{- $redis := .Values.redis -}}
auth: {{ include "radioscape.secretName" (list . "auth" .Values.auth.existingSecret) | quote }}
{{- if .Values.tls.enabled }}
tls: {{ include "radioscape.secretName" (list . "tls" .Values.tls.existingSecret) | quote }}
{{- end }}
{{- if or $redis.existingSecret (not $redis.externalUrl) }}
redis: {{ include "radioscape.secretName" (list . "redis" $redis.existingSecret) | quote }}
{{- end }}
{{- if and $redis.tls.enabled (or $redis.tls.existingSecret (not $redis.externalUrl)) }}
redisTls: {{ include "radioscape.secretName" (list . "redis-tls" $redis.tls.existingSecret) | quote }}
{{- end }}
{{- end -}}

{{/* Takes (list $ SUFFIX): what an earlier release stored, or nothing. Read it with fromYaml. */}}
{{- define "radioscape.storedSecret" -}}
{{- $name := include "radioscape.secretName" (append . "") -}}
{{ lookup "v1" "Secret" (first .).Release.Namespace $name | toYaml }}
{{- end -}}

{{/* Takes (list $ SUFFIX). It outlasts an uninstall, as Redis's volume does. Annotations may follow. */}}
{{- define "radioscape.secretHead" }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "radioscape.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
{{- end -}}

{{/* Takes (list $ COMPONENT): every name that reaches it in the cluster, with commas. */}}
{{- define "radioscape.names" -}}
{{- $name := printf "%s-%s" (include "radioscape.fullname" (first .)) (last .) -}}
{{- $spaced := printf "%s.%s" $name (first .).Release.Namespace -}}
{{ include "radioscape.host" . }},{{ $spaced }}.svc,{{ $spaced }},{{ $name }}
{{- end -}}

{{/* The names in the services' certificate, with commas. localhost is for a forwarded port. */}}
{{- define "radioscape.certificateHosts" -}}
{{- $hosts := list "localhost" -}}
{{- range $name, $_ := include "radioscape.services" . | fromYaml -}}
{{- $hosts = append $hosts (include "radioscape.names" (list $ $name)) -}}
{{- range $.Values.tls.extraHosts }}{{ $hosts = append $hosts (replace "{service}" $name .) }}{{ end -}}
{{- end -}}
{{ uniq $hosts | join "," }}
{{- end -}}

{{/* Variables that let the `radioscape` command call the services, given a token. It needs the tls volume. */}}
{{- define "radioscape.clientEnv" -}}
{{- range list "SERVER" "CONSOLE_SERVER" }}
- {name: RADIOSCAPE_{{ . }}, value: {{ include "radioscape.server" $ | quote }}}
{{- end }}
{{- if .Values.tls.enabled }}
- {name: RADIOSCAPE_TLS_CA, value: /etc/radioscape/tls/ca.crt}
{{- else }}
- {name: RADIOSCAPE_TLS, value: "off"}
{{- end }}
{{- end -}}
