{{/* Short enough for a StatefulSet's pods, with a suffix. */}}
{{- define "spokesync.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* For what is cluster-scoped, of which each namespace may have a release. */}}
{{- define "spokesync.globalName" -}}
{{ .Release.Namespace }}:{{ .Release.Name }}
{{- end }}

{{- define "spokesync.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "spokesync.imageName" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "spokesync.image" -}}
image: {{ include "spokesync.imageName" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "spokesync.pod" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  {{- $user := .Values.runAsUser | default "auto" }}
  {{- if eq (toString $user) "auto" }}
  {{- /* OpenShift gives each namespace its own range of IDs, and refuses a pod that names any other. */}}
  {{- $user = .Capabilities.APIVersions.Has "security.openshift.io/v1" | ternary "assigned" 65532 }}
  {{- end }}
  {{- if ne (toString $user) "assigned" }}
  runAsUser: {{ int64 $user }}
  runAsGroup: {{ int64 $user }}
  fsGroup: {{ int64 $user }}
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
priorityClassName: {{ .Values.priorityClassName | quote }}
nodeSelector: {{ toJson .Values.nodeSelector }}
{{- end }}

{{/* It is given the capabilities to add. */}}
{{- define "spokesync.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL], add: {{ toJson . }}}
{{- end }}

{{- define "spokesync.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}
