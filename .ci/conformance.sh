#!/bin/bash
# The MCP conformance suite from npm, with the Node that it needs from conda-forge. It starts nothing.
#   conformance.sh up     install; prints exports of TEST_CONFORMANCE, the program that internal/tools/team's test runs,
#                         and of SANDBOX_MCP_TEST_NODE, that Node
#   conformance.sh down   does nothing
set -euo pipefail
VERSION=0.1.16

# shellcheck source=.ci/lib.sh
. "$(dirname "$0")/lib.sh"
PREFIX=$TOOLS/conformance-$VERSION

up() {
  if [ ! -x "$PREFIX/run" ]; then
    npm_need "$PREFIX" "@modelcontextprotocol/conformance@$VERSION"
    # The cache shortens the start-up, which each scenario pays.
    printf '#!/bin/bash\nNODE_COMPILE_CACHE=%q exec %q %q "$@"\n' "$PREFIX/cache" \
      "$PREFIX/node/bin/node" "$PREFIX/node_modules/.bin/conformance" >"$PREFIX/run"
    chmod +x "$PREFIX/run"
  fi
  printf 'export TEST_CONFORMANCE=%q SANDBOX_MCP_TEST_NODE=%q\n' "$PREFIX/run" "$PREFIX/node/bin/node"
}

case ${1:-} in
  up) up ;;
  down) ;;
  *) die "usage: up|down" ;;
esac
