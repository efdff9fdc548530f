apiVersion: v2
name: spokesync-hub
description: Keeps a fleet of Kubernetes clusters in step with the policies and Deliveries of one API server
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
