{{- $wanted := dict }}
{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $_ := set $wanted "tls" (include "radioscape.certificateHosts" .) }}
{{- end }}
{{- if and .Values.redis.tls.enabled (not (or .Values.redis.tls.existingSecret .Values.redis.externalUrl)) }}
{{- $_ := set $wanted "redis-tls" (printf "localhost,%s" (include "radioscape.names" (list . "redis"))) }}
{{- end }}
{{- if $wanted }}
{{- /* The authority is kept, so that a certificate can gain a name and callers still trust it. */}}
{{- $days := 3650 }}
{{- $authority := dict }}
{{- with (include "radioscape.storedSecret" (list . "authority") | fromYaml).data }}
{{- $authority = buildCustomCert (get . "tls.crt") (get . "tls.key") }}
{{- else }}
{{- $authority = genCA (printf "%s authority" (include "radioscape.fullname" .)) $days }}
{{- end }}
{{- $caCert := b64enc $authority.Cert }}
{{- include "radioscape.secretHead" (list . "authority") }}
type: kubernetes.io/tls
data:
  tls.crt: {{ $caCert }}
  tls.key: {{ b64enc $authority.Key }}
{{- range $suffix, $hosts := $wanted }}
{{- $stored := include "radioscape.storedSecret" (list $ $suffix) | fromYaml }}
{{- include "radioscape.secretHead" (list $ $suffix) }}
    radioscape/hosts: {{ quote $hosts }}
type: kubernetes.io/tls
data:
  {{- if and (eq $hosts (dig "metadata" "annotations" "radioscape/hosts" "" $stored)) (eq $caCert (dig "data" "ca.crt" "" $stored)) }}
  {{- toYaml $stored.data | nindent 2 }}
  {{- else }}
  {{- $certificate := genSignedCert (include "radioscape.fullname" $) nil (splitList "," $hosts | compact) $days $authority }}
  ca.crt: {{ $caCert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
{{- end }}
{{- if and .Values.gateway.enabled (hasKey $wanted "tls") }}
---
# A BackendTLSPolicy reads its authority from a ConfigMap.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "radioscape.metadata" (list . "authority") | nindent 2 }}
data:
  ca.crt: {{ quote $authority.Cert }}
{{- end }}
{{- end }}
