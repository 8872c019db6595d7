provider: kubernetes
image: debian:bookworm
kubernetes:
  namespace: sandboxes
workspace:
  source: {empty: true}
lifecycle:
  policy: longrunning # so that processes outlive a replica
  idle_timeout: 2h
resources: {memory: 2GiB, cpus: 2}
tenants: {max_sandboxes: 5}
store:
  # The password and the keys come from the Secret sandbox-mcp-store.
  database: postgres://sandbox_mcp@postgres.example.com/sandbox_mcp
  blobs: s3://sandbox-mcp?endpoint=https://s3.example.com
