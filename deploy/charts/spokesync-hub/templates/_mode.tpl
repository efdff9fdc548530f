{{/*
Gives JSON with the `mode`, and the `secret` that has the hub's kubeconfig. Without the value `mode`, a release keeps the
mode that its Deployment shows, so that an upgrade never points the hub at another API server.
*/}}
{{- define "spokesync.api" -}}
{{- $name := include "spokesync.name" . }}
{{- $storeSecret := printf "%s-admin" $name }}
{{- $mode := .Values.mode }}
{{- $secret := .Values.kubeconfig.existingSecret }}
{{- if not $mode }}
{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace $name }}
{{- if not $running }}
{{- fail "choose where policies and the objects to deliver are kept: --set mode=store (an API server that this chart runs; the usual choice), mode=host (this cluster's, where each Deployment that you deliver also runs) or mode=kubeconfig (another)" }}
{{- end }}
{{- $mode = "host" }}
{{- range $running.spec.template.spec.volumes }}
{{- if eq .name "kubeconfig" }}
{{- $mode = eq .secret.secretName $storeSecret | ternary "store" "kubeconfig" }}
{{- $secret = $secret | default .secret.secretName }}
{{- end }}
{{- end }}
{{- end }}
{{- if eq $mode "store" }}
{{- $secret = $storeSecret }}
{{- else if and (eq $mode "kubeconfig") (not $secret) }}
{{- fail "mode kubeconfig needs kubeconfig.existingSecret" }}
{{- end }}
{{- dict "mode" $mode "secret" $secret | toJson }}
{{- end }}

{{- define "spokesync.mode" -}}
{{ (include "spokesync.api" . | fromJson).mode }}
{{- end }}
