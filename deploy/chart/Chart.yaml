apiVersion: v2
name: headrace
description: Serves one model, and keeps a verified copy of it on chosen nodes
type: application
version: 0.1.0
kubeVersion: ">=1.25.0-0"
