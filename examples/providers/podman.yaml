# Sandboxes in Podman, through its command line. The image needs sh.
provider: command
image: docker.io/library/buildpack-deps:trixie
command:
  isolated: true
  create: [podman, create, "--name={name}", "--label-file={label_file}",
           --network=none, --cap-drop=all, --security-opt=no-new-privileges, --user=0, --no-healthcheck,
           "--memory={memory}", "--memory-swap={memory}", "--cpus={cpus}",
           "--volume={guest_folder}:/.sandbox-mcp:ro,z", --entrypoint=/.sandbox-mcp/sandbox-mcp,
           "{image}", guest, start, "{settings}", /.sandbox-mcp-state]
  start: [podman, start, "{name}"]
  connect: [podman, exec, --interactive, "{name}", /.sandbox-mcp/sandbox-mcp, guest, relay, --socket, "@{name}"]
  stop: [podman, stop, --time=0, "{name}"]
  destroy: [podman, rm, --force, --time=0, --volumes, "{name}"]
  list: [podman, ps, --all, --filter=label=sandbox-mcp, '--format={{.State}} {{index .Labels "sandbox-mcp"}}']
