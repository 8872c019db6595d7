# Sandboxes have a namespace of their own: the server's role covers every pod in it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sandboxes
resources: [namespace.yaml, role.yaml, rolebinding.yaml, networkpolicy.yaml, limits.yaml]
