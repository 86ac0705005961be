{{- $secrets := include "radioscape.secrets" . | fromYaml }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "radioscape.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "radioscape.podBasics" (list . .Values.defaults) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "radioscape.projectImage" (list . .Values.defaults.image) | nindent 6 }}
      command: [python3, -c, {{ .Files.Get "files/smoke.py" | quote }}]
      args: {{ omit (include "radioscape.services" . | fromYaml) "console" "classifier-gpu" | keys | sortAlpha | toJson }}
      env:
        {{- include "radioscape.clientEnv" . | nindent 8 }}
        {{- with (include "radioscape.services" . | fromYaml).console }}
        {{- if .webPort }}
        - {name: CONSOLE_URL, value: "http://{{ include "radioscape.host" (list $ "console-web") }}:{{ .webPort }}"}
        {{- end }}
        {{- end }}
        - name: TOKENS
          valueFrom:
            secretKeyRef: {name: {{ quote $secrets.auth }}, key: admin-token}
      securityContext:
        {{- include "radioscape.containerSecurity" . | nindent 8 }}
      resources:
        requests: {cpu: 10m, memory: 128Mi}
        limits: {memory: 1Gi}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if $secrets.tls }}
        - {name: tls, mountPath: /etc/radioscape/tls, readOnly: true}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- with $secrets.tls }}
    - name: tls
      secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
    {{- end }}
