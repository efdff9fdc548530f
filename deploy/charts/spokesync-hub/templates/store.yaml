{{- if eq (include "spokesync.mode" .) "store" }}
{{- $name := printf "%s-store" (include "spokesync.name" .) }}
{{- $store := .Values.store }}
{{- $selector := dict "app.kubernetes.io/name" "spokesync-store" "app.kubernetes.io/instance" .Release.Name | toJson }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ toJson $store.service.annotations }}
spec:
  type: {{ $store.service.type }}
  selector: {{ $selector }}
  ports:
    - name: https
      port: {{ $store.service.port }}
      targetPort: https
      {{- with $store.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ $selector }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: {{ $selector }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $store.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $store.size }}}
  template:
    metadata:
      labels: {{ $selector }}
    spec:
      {{- include "spokesync.pod" . | nindent 6 }}
      tolerations: {{ toJson .Values.tolerations }}
      serviceAccountName: {{ $name }}
      volumes:
        - name: keys
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
      initContainers:
        - name: keys
          {{- include "spokesync.image" . | nindent 10 }}
          command: [spokesync]
          args:
            - store-keys
            - --namespace={{ .Release.Namespace }}
            - --keys-secret={{ $name }}
            - --admin-secret={{ include "spokesync.name" . }}-admin
            - --service={{ $name }}.{{ .Release.Namespace }}.svc:{{ $store.service.port }}
            - --local=127.0.0.1:6443
            - --folder=/etc/store
          {{- include "spokesync.confined" list | nindent 10 }}
          resources: {{ toJson $store.resources.controllers }}
          volumeMounts:
            - {name: keys, mountPath: /etc/store}
      containers:
        - name: etcd
          image: {{ printf "%s/etcd:%s" $store.registry $store.etcdVersion | quote }}
          command: [etcd]
          # Only this pod can reach it.
          args:
            - --data-dir=/var/lib/store/etcd
            - --quota-backend-bytes={{ mul $store.quotaGiB 1073741824 }}
            - --listen-client-urls=http://127.0.0.1:2379
            - --advertise-client-urls=http://127.0.0.1:2379
            - --listen-peer-urls=http://127.0.0.1:2380
          {{- include "spokesync.confined" list | nindent 10 }}
          resources: {{ toJson $store.resources.etcd }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/store}
        - name: api-server
          image: {{ printf "%s/kube-apiserver:%s" $store.registry $store.kubernetesVersion | quote }}
          command: [kube-apiserver]
          args:
            - --etcd-servers=http://127.0.0.1:2379
            - {{ printf "--bind-address=%s" (trimAll "[]" .Values.bindAddress) | quote }}
            - --advertise-address=$(POD_IP)
            - --endpoint-reconciler-type=none
            - --tls-cert-file=/etc/store/tls.crt
            - --tls-private-key-file=/etc/store/tls.key
            - --token-auth-file=/etc/store/tokens.csv
            - --authorization-mode=RBAC
            - --service-account-issuer=https://store.spokesync.internal
            - --service-account-key-file=/etc/store/accounts.key
            - --service-account-signing-key-file=/etc/store/accounts.key
            - --service-cluster-ip-range={{ $store.serviceCIDR }}
            # What is stored here is meant for other clusters. It must not be changed or refused by
            # another stored object, nor wait for a controller that does not run.
            - --allow-privileged
            - --disable-admission-plugins={{ join "," (list
                "DefaultIngressClass" "DefaultStorageClass" "DefaultTolerationSeconds" "LimitRanger" "MutatingAdmissionWebhook"
                "PodSecurity" "Priority" "ResourceQuota" "RuntimeClass" "ServiceAccount" "StorageObjectInUseProtection"
                "ValidatingAdmissionPolicy" "ValidatingAdmissionWebhook") }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: https, containerPort: 6443}
          startupProbe:
            httpGet: {scheme: HTTPS, path: /livez, port: https}
            periodSeconds: 2
            timeoutSeconds: 15
            failureThreshold: 300
          readinessProbe:
            httpGet: {scheme: HTTPS, path: /readyz, port: https}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {scheme: HTTPS, path: /livez, port: https}
            timeoutSeconds: 15
            failureThreshold: 18
          # The image's program has this capability set on its file, and cannot be started without it.
          {{- include "spokesync.confined" (list "NET_BIND_SERVICE") | nindent 10 }}
          resources: {{ toJson $store.resources.apiServer }}
          volumeMounts:
            - {name: keys, mountPath: /etc/store, readOnly: true}
        - name: controllers
          image: {{ printf "%s/kube-controller-manager:%s" $store.registry $store.kubernetesVersion | quote }}
          command: [kube-controller-manager]
          args:
            - --kubeconfig=/etc/store/kubeconfig
            - --controllers=namespace,garbagecollector
            - --leader-elect=false
            - --secure-port=0
          {{- include "spokesync.confined" list | nindent 10 }}
          resources: {{ toJson $store.resources.controllers }}
          volumeMounts:
            - {name: keys, mountPath: /etc/store, readOnly: true}
{{- end }}
