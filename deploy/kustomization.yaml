# docs/team.md says what to set before: kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server, sandboxes]
images:
  - name: sandbox-mcp
    newName: registry.example.com/sandbox-mcp
    newTag: latest
