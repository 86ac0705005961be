{{- $monitoring := .Values.monitoring }}
{{- if or $monitoring.dashboards.enabled $monitoring.stack.enabled }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "radioscape.metadata" (list $ (include "radioscape.dashboard" $path)) | nindent 2 }}
    {{- if and $monitoring.dashboards.enabled $monitoring.dashboards.labels }}
    {{- toYaml $monitoring.dashboards.labels | nindent 4 }}
    {{- end }}
data:
  {{- ($.Files.Glob $path).AsConfig | nindent 2 }}
{{- end }}
{{- end }}
