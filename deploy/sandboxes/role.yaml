apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sandbox-mcp
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, delete]
  # Exec over a WebSocket is a get. From Kubernetes 1.35 it also needs create.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # Only events say why a node cannot set up a pod, or that an autoscaler is adding one.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # This namespace alone. It owns the pods, so that nodes can be drained, and on OpenShift it names their user id.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  # To see that a policy closes sandboxes and that none opens them. The server cannot change any.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
