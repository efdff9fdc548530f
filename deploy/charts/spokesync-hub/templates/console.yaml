{{- /* It is given the values below `console`. */}}
{{- define "spokesync.consoleFlags" -}}
{{- with .url }}
- {{ printf "--console-url=%s" . | quote }}
{{- end }}
{{- if (.oidc).issuer }}
{{- $_ := required "console.oidc needs console.url" .url }}
- {{ printf "--oidc-issuer=%s" .oidc.issuer | quote }}
- {{ required "console.oidc needs a clientID" .oidc.clientID | printf "--oidc-client-id=%s" | quote }}
{{- range $key := list "scopes" "usernameClaim" "usernamePrefix" "groupsClaim" "groupsPrefix" }}
{{- if hasKey $.oidc $key }}
- {{ get $.oidc $key | join "," | printf "--oidc-%s=%s" (kebabcase $key) | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- /* After `helm upgrade --reuse-values`, the values may lack the chart's defaults. */}}
{{- if (.Values.console).enabled }}
{{- $name := printf "%s-console" (include "spokesync.name" .) }}
{{- $service := .Values.console.service | default dict }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ $service.annotations | default dict | toJson }}
spec:
  type: {{ $service.type | default "ClusterIP" }}
  selector: {{- include "spokesync.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ $service.port | default 80 }}, targetPort: console}
{{- if (.Values.console.ingress).enabled }}
{{- $ingress := .Values.console.ingress }}
{{- $url := required "console.ingress needs console.url" .Values.console.url | urlParse }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ $ingress.annotations | default dict | toJson }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if eq $url.scheme "https" }}
  tls:
    - hosts: [{{ quote $url.hostname }}]
      {{- with $ingress.tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  {{- end }}
  rules:
    - host: {{ quote $url.hostname }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: {{ $name }}, port: {name: http}}}}
{{- end }}
{{- end }}
