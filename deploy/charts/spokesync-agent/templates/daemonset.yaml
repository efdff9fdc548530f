{{- if eq (empty .Values.cluster) (not .Values.clusterFromNodeName) }}
{{- fail "set either cluster, which is this cluster's name on the hub, or clusterFromNodeName" }}
{{- end }}
{{- if and .Values.token .Values.existingSecret }}
{{- fail "set either token or existingSecret" }}
{{- end }}
{{- $metricsPort := .Values.metricsPort | default (empty .Values.hostNetwork | ternary 9091 19091) | int }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "spokesync.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "spokesync.selector" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "spokesync.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "spokesync.selector" . | nindent 8 }}
    spec:
      {{- include "spokesync.pod" . | nindent 6 }}
      {{- $tolerations := .Values.tolerations | default list }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      # The cluster's own DNS does not run before the network plugin does.
      dnsPolicy: Default
      {{- range list "node.kubernetes.io/not-ready" "node.cloudprovider.kubernetes.io/uninitialized" "node.cluster.x-k8s.io/uninitialized" }}
      {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists" "effect" "NoSchedule") }}
      {{- end }}
      {{- end }}
      tolerations: {{ toJson $tolerations }}
      serviceAccountName: {{ include "spokesync.name" . }}
      containers:
        - name: agent
          {{- include "spokesync.image" . | nindent 10 }}
          command: [spokesync-agent]
          args:
            - --hub={{ .Values.hub }}
            - --namespace={{ .Release.Namespace }}
            - --concurrency={{ .Values.concurrency }}
            {{- /* YAML reads an unquoted `off` as false. An upgrade with --reuse-values may have no such value. */}}
            {{- if hasKey .Values "access" }}
            - --access={{ .Values.access | default "off" }}
            {{- end }}
            - --metrics-listen={{ .Values.bindAddress }}:{{ $metricsPort }}
            - --log-format={{ .Values.logFormat }}
            - {{ printf "--own-image=%s" (include "spokesync.imageName" .) | quote }}
            - --managed-by=helm
            - --token-file=/etc/spokesync/token
          env:
            - name: SPOKESYNC_CLUSTER
              {{- if .Values.clusterFromNodeName }}
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
              {{- else }}
              value: {{ .Values.cluster | quote }}
              {{- end }}
            {{- with .Values.apiServer }}
            - {name: KUBERNETES_SERVICE_HOST, value: {{ regexReplaceAll ":[0-9]+$" . "" | trimAll "[]" | quote }}}
            - {name: KUBERNETES_SERVICE_PORT, value: {{ regexFind "[0-9]+$" . | quote }}}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ $metricsPort }}}
          {{- include "spokesync.probes" . | nindent 10 }}
          {{- include "spokesync.confined" list | nindent 10 }}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: token, mountPath: /etc/spokesync, readOnly: true}
      volumes:
        - name: token
          secret:
            secretName: {{ .Values.existingSecret | default (printf "%s-token" (include "spokesync.name" .)) | quote }}
            # It may be deleted once the cluster has joined.
            optional: true
{{- if not .Values.existingSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "spokesync.name" . }}-token
  namespace: {{ .Release.Namespace | quote }}
data:
  token: {{ .Values.token | b64enc | quote }}
{{- end }}
