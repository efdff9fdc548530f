{{- $api := include "spokesync.api" . | fromJson }}
{{- $isHost := eq $api.mode "host" }}
{{- $console := and (.Values.console).enabled .Values.console | default dict }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "spokesync.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "spokesync.selector" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "spokesync.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "spokesync.selector" . | nindent 8 }}
    spec:
      {{- include "spokesync.pod" . | nindent 6 }}
      tolerations: {{ toJson .Values.tolerations }}
      # git leaves orphaned processes behind. With this, the pod's sandbox is the first process, and reaps them.
      shareProcessNamespace: true
      {{- if $isHost }}
      serviceAccountName: {{ include "spokesync.name" . }}
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "spokesync.selector" . | nindent 14 }}
      containers:
        - name: hub
          {{- include "spokesync.image" . | nindent 10 }}
          command: [spokesync-hub]
          args:
            - --listen={{ .Values.bindAddress }}:7443
            - --advertise=$(POD_IP)
            - --metrics-listen={{ .Values.bindAddress }}:9090
            {{- if (.Values.webhook).enabled }}
            - --webhook-listen={{ .Values.bindAddress }}:8080
            {{- end }}
            {{- if $console }}
            - --console-listen={{ .Values.bindAddress }}:8090
            {{- include "spokesync.consoleFlags" $console | nindent 12 }}
            {{- end }}
            - --namespace={{ .Release.Namespace }}
            - --deletion-brake={{ int64 .Values.deletionBrake }}
            - --cert-lifetime={{ .Values.certLifetime }}
            - --log-format={{ .Values.logFormat }}
            - {{ printf "--own-image=%s" (include "spokesync.imageName" .) | quote }}
            - --managed-by=helm
            {{- range .Values.tenantSourceAllow }}
            - --tenant-source-allow={{ . }}
            {{- end }}
            {{- if not $isHost }}
            - --kubeconfig=/etc/spokesync/kubeconfig
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: TMPDIR, value: /var/cache/spokesync}
            {{- with ($console.oidc).existingSecret }}
            - {name: SPOKESYNC_OIDC_CLIENT_SECRET, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: clientSecret}}}
            - {name: SPOKESYNC_OIDC_CA, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: ca.crt, optional: true}}}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: link, containerPort: 7443}
            - {name: metrics, containerPort: 9090}
            {{- if (.Values.webhook).enabled }}
            - {name: webhook, containerPort: 8080}
            {{- end }}
            {{- if $console }}
            - {name: console, containerPort: 8090}
            {{- end }}
          {{- include "spokesync.probes" . | nindent 10 }}
          {{- include "spokesync.confined" list | nindent 10 }}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: artifacts, mountPath: /var/cache/spokesync}
            {{- if not $isHost }}
            - {name: kubeconfig, mountPath: /etc/spokesync, readOnly: true}
            {{- end }}
      volumes:
        - {name: artifacts, emptyDir: {sizeLimit: {{ .Values.artifactsSizeLimit | default "10Gi" }}}}
      {{- if not $isHost }}
        - name: kubeconfig
          secret:
            secretName: {{ quote $api.secret }}
            # The pod waits until the Secret has this key.
            items: [{key: kubeconfig, path: kubeconfig}]
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "spokesync.name" . }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "spokesync.selector" . | nindent 6 }}
