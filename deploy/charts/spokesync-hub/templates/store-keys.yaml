{{- if eq (include "spokesync.mode" .) "store" }}
{{- $name := printf "%s-store" (include "spokesync.name" .) }}
{{- $admin := printf "%s-admin" (include "spokesync.name" .) }}
# The store's pod makes its own keys when it first starts, so every render of this chart is the same. It keeps them in a
# Secret that is no part of the chart, and so outlasts an uninstall, as the volume does. It writes the kubeconfig here.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $admin }}
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $name }}, {{ $admin }}]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
