{{- if .Values.gateway.enabled }}
{{- $fullname := include "radioscape.fullname" . }}
{{- $services := include "radioscape.services" . | fromYaml }}
{{- if not .Values.gateway.parentRefs }}{{ fail "gateway.enabled needs gateway.parentRefs" }}{{ end }}
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata:
  {{- include "radioscape.metadata" (list . "grpc") | nindent 2 }}
spec:
  parentRefs: {{ toJson .Values.gateway.parentRefs }}
  {{- with .Values.gateway.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    {{- range $name, $service := $services }}
    {{- with $service.apis }}
    - matches:
        {{- range . }}
        - method: {service: radioscape.v1.{{ . }}}
        {{- end }}
      backendRefs:
        - {name: {{ $fullname }}-{{ $name }}, port: {{ (include "radioscape.ports" $ | fromYaml).grpc }}}
    {{- end }}
    {{- end }}
{{- range $name, $service := $services }}
{{- if and $.Values.tls.enabled $service.apis }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata:
  {{- include "radioscape.metadata" (list $ $name) | nindent 2 }}
spec:
  targetRefs:
    - {group: "", kind: Service, name: {{ $fullname }}-{{ $name }}, sectionName: grpc}
  validation:
    hostname: {{ include "radioscape.host" (list $ $name) }}
    caCertificateRefs:
      {{- with $.Values.tls.existingSecret }}
      - {group: "", kind: Secret, name: {{ quote . }}}
      {{- else }}
      - {group: "", kind: ConfigMap, name: {{ $fullname }}-authority}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
