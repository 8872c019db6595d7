#!/bin/bash
# A git that has reftable, from conda-forge, because Debian's is too old.
#   git.sh up     install; prints an export of SANDBOX_MCP_TEST_GIT, the program's path
#   git.sh down   nothing runs, so this does nothing
set -euo pipefail

# shellcheck source=.ci/lib.sh
. "$(dirname "$0")/lib.sh"

case ${1:-} in
  up) conda_need "$TOOLS/git-new" 'git>=2.45'; echo "export SANDBOX_MCP_TEST_GIT='$TOOLS/git-new/bin/git'" ;;
  down) ;;
  *) die "usage: up|down" ;;
esac
