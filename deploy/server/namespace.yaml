apiVersion: v1
kind: Namespace
metadata:
  name: sandbox-mcp
  labels:
    pod-security.kubernetes.io/enforce: restricted
