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
