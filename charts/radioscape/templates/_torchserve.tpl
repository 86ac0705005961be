{{/*
TorchServe makes a new key at each start, so it shares a pod and that file with the classifier, and listens only on
loopback. As a sidecar it outlives the classifier's drain. The classifier's readiness makes a real prediction.
*/}}
{{- define "radioscape.torchserve" -}}
- name: torchserve
  {{- include "radioscape.projectImage" (list . .Values.torchserve.image) | nindent 2 }}
  restartPolicy: Always
  env:
    - {name: TORCHSERVE_HOST, value: 127.0.0.1}
  # Holds the classifier back until the model answers.
  startupProbe:
    exec: {command: [torchserve-ready]}
    initialDelaySeconds: 5
    periodSeconds: 5
    timeoutSeconds: 20
    failureThreshold: 60
  livenessProbe:
    exec: {command: [torchserve-ready]}
    periodSeconds: 60
    timeoutSeconds: 30
  securityContext:
    {{- include "radioscape.containerSecurity" . | nindent 4 }}
  resources: {{ toJson .Values.torchserve.resources }}
  volumeMounts:
    - {name: torchserve, mountPath: /tmp}
{{- end -}}
