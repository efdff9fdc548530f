# A backup each night, encrypted to an age key and kept in a bucket with the last 30. It is for a hub in mode host.
# See docs/tasks/backup.md.
apiVersion: v1
kind: Secret
metadata: {name: spokesync-backup, namespace: spokesync-system}
stringData:
  # The public half of the key that `age-keygen` made. Keep the private half away from the hub.
  SPOKESYNC_AGE_RECIPIENT: AGE-PUBLIC-KEY
  AWS_ENDPOINT_URL: https://s3.example.com
  AWS_REGION: us-east-1
  AWS_ACCESS_KEY_ID: ACCESS-KEY
  AWS_SECRET_ACCESS_KEY: SECRET-KEY
---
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
          securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: backup
              image: registry.example.com/spokesync:0.2.0
              command: [spokesync]
              args: [backup, "s3://backups/fleet", --keep=30]
              envFrom: [{secretRef: {name: spokesync-backup}}]
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
