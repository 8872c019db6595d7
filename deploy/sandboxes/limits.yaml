# The provider limits memory and CPU. This limits the disk: a pod that writes more is evicted.
apiVersion: v1
kind: LimitRange
metadata:
  name: sandbox-mcp
spec:
  limits:
    - type: Container
      default: {ephemeral-storage: 20Gi}
      defaultRequest: {ephemeral-storage: 256Mi}
