#!/bin/bash
# The official devcontainer command from npm, with the Node that it needs from conda-forge. It starts nothing.
#   devcontainer.sh up     install; prints an export of TEST_DEVCONTAINER, the program that our reading of the file is compared with
#   devcontainer.sh down   does nothing
set -euo pipefail
VERSION=0.91.0

# shellcheck source=.ci/lib.sh
. "$(dirname "$0")/lib.sh"
PREFIX=$TOOLS/devcontainer-$VERSION

up() {
  if [ ! -x "$PREFIX/run" ]; then
    npm_need "$PREFIX" "@devcontainers/cli@$VERSION"
    # The cache shortens the start-up, which each sample pays.
    printf '#!/bin/bash\nNODE_COMPILE_CACHE=%q exec %q %q "$@"\n' "$PREFIX/cache" \
      "$PREFIX/node/bin/node" "$PREFIX/node_modules/.bin/devcontainer" >"$PREFIX/run"
    chmod +x "$PREFIX/run"
  fi
  printf 'export TEST_DEVCONTAINER=%q\n' "$PREFIX/run"
}

case ${1:-} in
  up) up ;;
  down) ;;
  *) die "usage: up|down" ;;
esac
