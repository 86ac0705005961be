{{/* Short enough for a suffix, and for the hash that a StatefulSet adds. */}}
{{- define "radioscape.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-radioscape" .Release.Name) (contains "radioscape" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{/* Takes (list $ COMPONENT). A selector cannot change, so it holds no version. */}}
{{- define "radioscape.selectorLabels" -}}
app.kubernetes.io/name: radioscape
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "radioscape.labels" -}}
{{- $root := first . -}}
{{ include "radioscape.selectorLabels" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* Takes (list $ COMPONENT): the name, namespace and labels of that component's objects. */}}
{{- define "radioscape.metadata" -}}
name: {{ include "radioscape.fullname" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "radioscape.labels" . | nindent 2 }}
{{- end -}}

{{/* The enabled services by name, each over `defaults`. Read it with fromYaml. */}}
{{- define "radioscape.services" -}}
{{- $services := dict -}}
{{- range $name, $own := .Values.services -}}
{{- $service := mergeOverwrite (deepCopy $.Values.defaults) (deepCopy $own) -}}
{{- if $service.enabled }}{{ $_ := set $services $name $service }}{{ end -}}
{{- end -}}
{{- toYaml $services -}}
{{- end -}}

{{/* Ports by name. Read it with fromYaml. */}}
{{- define "radioscape.ports" -}}
{grpc: 7650, metrics: 7651, health: 7652, web: 7653, redis: 6379}
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "radioscape.host" -}}
{{- $root := first . -}}
{{ include "radioscape.fullname" $root }}-{{ last . }}.{{ $root.Release.Namespace }}.svc.{{ $root.Values.clusterDomain }}
{{- end -}}

{{/* What a client in the cluster gives as --server. */}}
{{- define "radioscape.server" -}}
{{ include "radioscape.host" (list . "{service}") }}:{{ (include "radioscape.ports" . | fromYaml).grpc }}
{{- end -}}

{{/* Takes a service: the container port for browsers. It is `webPort`, unless that is privileged or reserved. */}}
{{- define "radioscape.webContainerPort" -}}
{{- $ports := include "radioscape.ports" . | fromYaml -}}
{{- $isUnusable := or (lt (int .webPort) 1024) (has (float64 .webPort) (values $ports)) -}}
{{ ternary $ports.web .webPort $isUnusable }}
{{- end -}}

{{/* Takes (list $ IMAGE), whose parts replace those of `image`. Its repository is used unchanged. */}}
{{- define "radioscape.image" -}}
{{- $image := mergeOverwrite (deepCopy (first .).Values.image) (last .) -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default (first .).Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end -}}

{{/*
As radioscape.image, for one of the project's images, whose repository gets the registry as a prefix. Without
image.registry, the registry is the prefix of image.repository, and a repository with its own prefix is complete.
*/}}
{{- define "radioscape.projectImage" -}}
{{- $default := (first .).Values.image -}}
{{- $repository := (last .).repository | default $default.repository -}}
{{- $isComplete := ternary (regexMatch "^(localhost|[^/]*[.:][^/]*)/" $repository) (contains "/" $repository) (not (empty $default.registry)) -}}
{{- if not $isComplete -}}
{{- $registry := $default.registry | default (regexFind "^.*/" $default.repository) -}}
{{- $message := "image.registry is required: the images are not published, so run `make images`, push them, and set it to their registry, such as registry.example.com/team" -}}
{{- $repository = printf "%s/%s" (required $message $registry | trimSuffix "/") $repository -}}
{{- end -}}
{{ include "radioscape.image" (list (first .) (merge (dict "repository" $repository) (last .))) }}
{{- end -}}

{{/* With containerSecurity, this meets the restricted Pod Security level. */}}
{{- define "radioscape.podSecurity" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
fsGroup: 10001
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{- define "radioscape.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}

{{/* Takes (list $ VALUES), where VALUES may place the pod. Service links would set RADIOSCAPE_* variables. */}}
{{- define "radioscape.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  {{- include "radioscape.podSecurity" . | nindent 2 }}
{{- $placement := pick (last .) "nodeSelector" "tolerations" "affinity" }}
{{- range $key, $value := set $placement "imagePullSecrets" (first .).Values.imagePullSecrets }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}
