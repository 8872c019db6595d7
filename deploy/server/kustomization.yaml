apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sandbox-mcp
resources: [namespace.yaml, serviceaccount.yaml, deployment.yaml, service.yaml, disruptionbudget.yaml]
configMapGenerator:
  - name: sandbox-mcp-config
    files: [config.yaml]
  - name: sandbox-mcp-address
    literals:
      - PUBLIC_URL=https://mcp.example.com
      - PREVIEW_URL= # such as https://*.preview.example.net; with none, there are no previews
