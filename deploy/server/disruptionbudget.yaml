apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sandbox-mcp
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: sandbox-mcp}
