#!/bin/bash
# An OpenID Connect issuer and the official MCP client libraries from npm, with the Node that they need from conda-forge.
# It starts nothing.
#   oidc.sh up     install; prints the export of TEST_OIDC, the folder that internal/tools/team's tests use
#   oidc.sh down   does nothing
set -euo pipefail
PACKAGES=(oidc-provider@9.16.1 @modelcontextprotocol/sdk@1.32.3 @modelcontextprotocol/client@2.6.0)

# shellcheck source=.ci/lib.sh
. "$(dirname "$0")/lib.sh"
PREFIX=$TOOLS/oidc

up() {
  npm_need "$PREFIX" "${PACKAGES[@]}"
  printf 'export TEST_OIDC=%q\n' "$PREFIX"
}

case ${1:-} in
  up) up ;;
  down) ;;
  *) die "usage: up|down" ;;
esac
