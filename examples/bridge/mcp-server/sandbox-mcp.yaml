# An MCP server of the host, whose tool `sign` appears in sandboxes as `signer_sign`. The key stays on the host.
#
#   go build -o ~/.local/bin/signer ./examples/bridge/mcp-server
#   SIGNING_KEY=... sandbox-mcp --config examples/bridge/mcp-server/sandbox-mcp.yaml exec -- host-tool call signer_sign text=hello
bridge:
  servers:
    signer:
      command: [signer]
      env: {KEY: {env: SIGNING_KEY}}
policy:
  commands: {allow: ["host-tool *"]}
  host_tools: {allow: ["signer_*"]}
