{{/* The certificate has one fixed name, which each kubeconfig asks for. So it suits any address. */}}
{{- define "spokesync.kubeconfig" -}}
apiVersion: v1
kind: Config
current-context: store
contexts: [{name: store, context: {cluster: store, user: admin}}]
users: [{name: admin, user: {token: {{ index .keys "token" | b64dec | quote }}}}]
clusters:
  - name: store
    cluster:
      server: https://{{ .address }}
      tls-server-name: store.spokesync.internal
      certificate-authority-data: {{ index .keys "ca.crt" }}
{{ end }}

{{- if eq .Values.mode "store" }}
{{- $name := printf "%s-store" (include "spokesync.name" .) }}
{{- $keys := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $keys }}
{{- $ca := genCAWithKey "spokesync store" 7300 (genPrivateKey "ecdsa") }}
{{- $server := genSignedCertWithKey "store" nil (list "store.spokesync.internal") 7300 $ca (genPrivateKey "ecdsa") }}
{{- $keys = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $server.Cert) "tls.key" (b64enc $server.Key) }}
{{- $_ := set $keys "accounts.key" (genPrivateKey "ecdsa" | b64enc) }}
{{- $_ := set $keys "token" (randAlphaNum 48 | b64enc) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    # It stays with the volume, so that kubeconfigs still work after a new install.
    helm.sh/resource-policy: keep
data:
  {{- range list "ca.crt" "tls.crt" "tls.key" "accounts.key" "token" }}
  {{ . }}: {{ index $keys . }}
  {{- end }}
  tokens.csv: {{ printf "%s,admin,admin,system:masters\n" (index $keys "token" | b64dec) | b64enc }}
  kubeconfig: {{ include "spokesync.kubeconfig" (dict "keys" $keys "address" "127.0.0.1:6443") | b64enc }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "spokesync.name" . }}-admin
  namespace: {{ .Release.Namespace | quote }}
data:
  {{- $address := printf "%s.%s.svc:%d" $name .Release.Namespace (int .Values.store.service.port) }}
  kubeconfig: {{ include "spokesync.kubeconfig" (dict "keys" $keys "address" $address) | b64enc }}
{{- end }}
