# Sandboxes need no network: commands, the proxy and previews all travel through exec.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandbox-mcp
spec:
  podSelector:
    matchLabels:
      sandbox-mcp/network: closed
  policyTypes: [Ingress, Egress]
