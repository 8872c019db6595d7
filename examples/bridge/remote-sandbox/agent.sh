#!/bin/sh
# What a sandbox that runs elsewhere does, with curl alone. On your machine, in a git repository:
#
#   sandbox-mcp --config examples/bridge/host-tool/sandbox-mcp.yaml bridge --ngrok
#
# Paste the lines that it prints into the other sandbox's shell, and run this there.
set -eu
base=${SANDBOX_MCP_BRIDGE_URL%/mcp}

echo "Over MCP:"
curl -fsS "$SANDBOX_MCP_BRIDGE_URL" -H "Authorization: Bearer $SANDBOX_MCP_BRIDGE_TOKEN" \
	-H 'Content-Type: application/json' -H 'Accept: application/json, text/event-stream' \
	-d '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"recent","arguments":{"count":1}}}'

echo "From the shell, with a refreshed token:"
SANDBOX_MCP_BRIDGE_TOKEN=$(curl -fsS "$base/token" -d "refresh_token=$SANDBOX_MCP_BRIDGE_REFRESH_TOKEN" | sed 's/.*"access_token":"\([^"]*\)".*/\1/')
client=$(curl -fsS "$base/host-tool" -H "Authorization: Bearer $SANDBOX_MCP_BRIDGE_TOKEN")
sh -c "$client" host-tool call recent count=1
