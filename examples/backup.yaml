# A backup each night, for a hub in mode host. The file holds the CA's key, so guard the volume as you do the hub.
apiVersion: v1
kind: ServiceAccount
metadata: {name: spokesync-backup, namespace: spokesync-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: spokesync-backup}
rules: [{apiGroups: ["*"], resources: ["*"], verbs: [get, list]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: spokesync-backup}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: spokesync-backup}
subjects: [{kind: ServiceAccount, name: spokesync-backup, namespace: spokesync-system}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: spokesync-backup, namespace: spokesync-system}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: spokesync-backup, namespace: spokesync-system}
spec:
  schedule: "0 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        spec:
          serviceAccountName: spokesync-backup
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: backup
              image: registry.example.com/spokesync:0.1.0
              command: [spokesync]
              args: [backup, /backups/fleet.backup]
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts: [{name: backups, mountPath: /backups}]
          volumes:
            - {name: backups, persistentVolumeClaim: {claimName: spokesync-backup}}
