apiVersion: v1
kind: Secret
metadata:
  name: password
data:
  password: {{ randAlphaNum 16 | b64enc }}
{{- range list "pre-install" "post-install" "post-upgrade" "pre-delete" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ . }}
  annotations:
    helm.sh/hook: {{ . }}
{{- end }}
