{{- $ports := include "radioscape.ports" . | fromYaml }}
{{- range $name, $service := include "radioscape.services" . | fromYaml }}
{{- $protocol := $service.appProtocol | default (ternary "https" "kubernetes.io/h2c" $.Values.tls.enabled) }}
{{- $grpc := dict "name" "grpc" "port" $ports.grpc "targetPort" "grpc" "appProtocol" $protocol }}
{{- $selector := include "radioscape.selectorLabels" (list $ $name) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "radioscape.metadata" (list $ $name) | nindent 2 }}
    radioscape/role: service
spec:
  # Headless: behind one address, a connection's calls would all reach one replica.
  clusterIP: None
  selector:
    {{- $selector | nindent 4 }}
  ports:
    {{- if ne $name "console" }}
    - {{ toJson $grpc }}
    {{- end }}
    - {name: metrics, port: {{ $ports.metrics }}, targetPort: metrics}
{{- with $service.webPort }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "radioscape.metadata" (list $ (print $name "-web")) | nindent 2 }}
spec:
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: web, port: {{ . }}, targetPort: web}
{{- end }}
{{- if and $.Values.loadBalancer.enabled $service.apis }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "radioscape.metadata" (list $ (print $name "-external")) | nindent 2 }}
  annotations: {{ toJson $.Values.loadBalancer.annotations | replace "{service}" $name }}
spec:
  type: LoadBalancer
  {{- with $.Values.loadBalancer.sourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {{ omit $grpc "appProtocol" | toJson }}
{{- end }}
{{- end }}
