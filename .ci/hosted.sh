#!/bin/bash
# The npm clients of Sprites, Daytona and Vercel, which check the stand-ins for those services. It starts nothing.
#   hosted.sh up     install; prints an export of SANDBOX_MCP_TEST_HOSTED_CLIENTS, a folder with them and their Node
#   hosted.sh down   does nothing
set -euo pipefail
CLIENTS=(@fly/sprites@0.1.0 @daytona/api-client@0.230.0 @daytona/toolbox-api-client@0.230.0 @vercel/sandbox@3.9.1)

# shellcheck source=.ci/lib.sh
. "$(dirname "$0")/lib.sh"
PREFIX=$TOOLS/hosted

up() {
  npm_need "$PREFIX" "${CLIENTS[@]}"
  printf 'export SANDBOX_MCP_TEST_HOSTED_CLIENTS=%q\n' "$PREFIX"
}

case ${1:-} in
  up) up ;;
  down) ;;
  *) die "usage: up|down" ;;
esac
