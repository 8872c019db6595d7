# Two commands of the host as tools. In a git repository:
#
#   sandbox-mcp --config examples/bridge/host-tool/sandbox-mcp.yaml exec -- host-tool call recent count=3
#
# `recent` runs at once. `tag` changes your repository, so each call waits for `sandbox-mcp approve`.
bridge:
  tools:
    recent:
      description: List the subjects of the latest commits in the user's repository.
      command: [git, log, --format=%s, --max-count, "{count}"]
      input:
        count: {type: integer, minimum: 1, maximum: 100, default: "10"}
    tag:
      description: Tag the present commit of the user's repository.
      command: [git, tag, "{name}"]
      input:
        name: {pattern: '^v[0-9]+\.[0-9]+\.[0-9]+$'}
policy:
  commands: {allow: ["host-tool *"]}
  host_tools: {allow: [recent], ask: [tag]}
