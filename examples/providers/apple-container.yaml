# Sandboxes in Apple's `container`, one virtual machine each. It needs jq.
#
# UNTRIED: this has never run on a Mac. So it does not set `isolated: true`. Add that once you have seen that a
# command in a sandbox reaches neither your files nor the network.
provider: command
image: docker.io/library/buildpack-deps:trixie
command:
  create: [container, create, --name, "{name}", --label, "sandbox-mcp={labels}",
           --network, none, --cap-drop, ALL, "--memory={memory}", "--cpus={cpus}",
           --volume, "{guest_folder}:/.sandbox-mcp:ro", --entrypoint, /.sandbox-mcp/sandbox-mcp,
           "{image}", guest, start, "{settings}", /.sandbox-mcp-state]
  start: [container, start, "{name}"]
  connect: [container, exec, -i, "{name}", /.sandbox-mcp/sandbox-mcp, guest, relay, --socket, "@{name}"]
  stop: [container, stop, --time, "0", "{name}"]
  destroy: [container, delete, --force, "{name}"]
  list:
    - bash
    - -c
    - >-
      set -o pipefail; container list --all --format json |
      jq -r '.[] | .configuration.labels["sandbox-mcp"] as $kept | select($kept) | "\(.status.state? // .status) \($kept)"'
