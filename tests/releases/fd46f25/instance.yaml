apiVersion: example.org/v1alpha1
kind: Box
metadata: {name: box, namespace: spokesync-system}
spec: {size: 3}
