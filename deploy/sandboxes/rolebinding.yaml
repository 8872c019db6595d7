apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sandbox-mcp
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sandbox-mcp}
subjects:
  - {kind: ServiceAccount, name: sandbox-mcp, namespace: sandbox-mcp}
