{{- if .Values.networkPolicy.enabled }}
{{- $ports := include "radioscape.ports" . | fromYaml }}
{{- $policy := .Values.networkPolicy }}
{{- $release := include "radioscape.selectorLabels" (list . "") | fromYaml }}
{{- $ownPods := dict "podSelector" (dict "matchLabels" $release) }}
{{- range $name, $service := include "radioscape.services" . | fromYaml }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "radioscape.metadata" (list $ $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "radioscape.selectorLabels" (list $ $name) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        {{- if ne $name "console" }}
        - port: {{ $ports.grpc }}
        {{- end }}
        {{- if or $service.webPort (eq $name "console") }}
        - port: {{ include "radioscape.webContainerPort" $service }}
        {{- end }}
      {{- with $policy.clients }}
      from: {{ append . $ownPods | toJson }}
      {{- end }}
    - ports:
        - port: {{ $ports.metrics }}
      from: {{ append ($policy.scrapers | default (list (dict "namespaceSelector" dict))) $ownPods | toJson }}
{{- end }}
{{- if not .Values.redis.externalUrl }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "radioscape.metadata" (list . "redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "radioscape.selectorLabels" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - port: {{ $ports.redis }}
      from:
        - podSelector:
            matchLabels: {{ merge (dict "radioscape/role" "service") $release | toJson }}
{{- end }}
{{- end }}
