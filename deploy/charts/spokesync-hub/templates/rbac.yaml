{{- if eq (include "spokesync.mode" .) "host" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "spokesync.name" . }}
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "spokesync.globalName" . }}
rules:
  - {apiGroups: [control.kubestellar.io, spokesync.io], resources: ["*"], verbs: ["*"]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list, watch, create, patch, delete]}
  # The policies by which the API server vouches for approvers, and for those who ask for a link to the console.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [approvals.spokesync.io, signins.spokesync.io]
    verbs: [get, create, patch]
  {{- if (.Values.console).enabled }}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  {{- end }}
  - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [list, watch, patch]}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [list, watch]}
  - {apiGroups: [cluster.open-cluster-management.io], resources: [managedclusters], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  # For properties and tenants. A Role cannot be made before its namespace, which must outlive this chart.
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [get, list, watch]}
  {{- range .Values.rbac.rules }}
  - {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "spokesync.globalName" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "spokesync.globalName" . | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "spokesync.name" . }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "spokesync.name" . }}
  namespace: {{ .Release.Namespace | quote }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create, update, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "spokesync.name" . }}
  namespace: {{ .Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "spokesync.name" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "spokesync.name" . }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
