apiVersion: v2
name: stowage
description: Local volumes with enforced sizes, and a replacement for the volume controllers of Kubernetes
type: application
version: 0.1.0
appVersion: v0.1.0
kubeVersion: ">=1.33.0-0"
home: https://github.com/stowage/stowage
keywords: [storage, csi, local-volumes]
