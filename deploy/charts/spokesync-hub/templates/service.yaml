apiVersion: v1
kind: Service
metadata:
  name: {{ include "spokesync.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector: {{- include "spokesync.selector" . | nindent 4 }}
  ports:
    - name: link
      port: {{ .Values.service.port }}
      targetPort: link
      {{- with .Values.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
---
# A Service of its own, so that no load balancer offers the metrics to the world.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "spokesync.name" . }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "spokesync.selector" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "spokesync.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
{{- /* After `helm upgrade --reuse-values`, the values may lack the chart's defaults. */}}
{{- if (.Values.webhook).enabled }}
{{- $service := .Values.webhook.service | default dict }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "spokesync.name" . }}-webhook
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ $service.annotations | default dict | toJson }}
spec:
  type: {{ $service.type | default "ClusterIP" }}
  selector: {{- include "spokesync.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ $service.port | default 80 }}, targetPort: webhook}
{{- end }}
