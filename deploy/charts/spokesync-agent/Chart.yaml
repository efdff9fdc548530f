apiVersion: v2
name: spokesync-agent
description: Keeps one cluster in step with a spokesync hub
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
