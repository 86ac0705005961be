{{- if .Values.disruptionBudgets.enabled }}
{{- range $name, $_ := include "radioscape.services" . | fromYaml }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "radioscape.metadata" (list $ $name) | nindent 2 }}
spec:
  # Not minAvailable, with which a single replica would block a node's drain.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "radioscape.selectorLabels" (list $ $name) | nindent 6 }}
{{- end }}
{{- end }}
