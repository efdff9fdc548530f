# All that a team writes, once examples/platform.yaml is applied.
apiVersion: platform.example.com/v1alpha1
kind: Website
metadata: {name: blog, namespace: team-a}
spec:
  title: Our blog
