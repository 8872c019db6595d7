#!/bin/bash
# The MCP conformance suite from npm, with the Node that it needs from conda-forge. It starts nothing.
#   conformance.sh up     install; prints an export of TEST_CONFORMANCE, the program that internal/tools/team's test runs
#   conformance.sh down   does nothing
set -euo pipefail
VERSION=0.1.16
PREFIX=${TOOLS:-/var/tmp/sandbox-mcp-tools}/conformance-$VERSION

up() {
  if [ ! -x "$PREFIX/run" ]; then
    [ -x "$PREFIX/node/bin/node" ] || micromamba create -q -y -p "$PREFIX/node" -c conda-forge nodejs=24 >&2
    PATH=$PREFIX/node/bin:$PATH npm install --prefix "$PREFIX" --ignore-scripts --no-audit --no-fund --silent \
      "@modelcontextprotocol/conformance@$VERSION" >&2
    # The cache shortens the start-up, which each scenario pays.
    printf '#!/bin/bash\nNODE_COMPILE_CACHE=%q exec %q %q "$@"\n' "$PREFIX/cache" \
      "$PREFIX/node/bin/node" "$PREFIX/node_modules/.bin/conformance" >"$PREFIX/run"
    chmod +x "$PREFIX/run"
  fi
  printf 'export TEST_CONFORMANCE=%q\n' "$PREFIX/run"
}

case ${1:-} in
  up) up ;;
  down) ;;
  *) echo "usage: ${0##*/} up|down" >&2; exit 1 ;;
esac
