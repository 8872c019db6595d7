apiVersion: v1
kind: ServiceAccount
metadata:
  name: sandbox-mcp
