#!/bin/bash
# The real clients for tests: Claude Code, Codex, Gemini CLI, OpenCode and the MCP Inspector, from npm, at pinned versions.
#   clients.sh [up]   install; prints the export of TEST_CLIENTS, the folder that holds their programs
#   clients.sh down   nothing runs, so this does nothing
# It runs none of them. The tests do, with no account and in a network namespace that has only loopback.
set -euo pipefail
SELF=$(realpath "$0")
PACKAGES=(@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 @modelcontextprotocol/inspector@2.12.0)
# OpenCode's main package would fetch its program for every kind of Linux.
OPENCODE=opencode-linux-$(uname -m | sed 's/x86_64/x64/; s/aarch64/arm64/')
OTHERS=(@google/gemini-cli@0.72.0 "$OPENCODE@1.19.5")

# shellcheck source=.ci/lib.sh
. "${SELF%/*}/lib.sh"
W=$TOOLS/clients
L=$W

install() {
  command -v npm >/dev/null || apt_need nodejs npm
  rm -rf "$W/node_modules" "$W/bin" "$W"/package*.json
  npm install --prefix "$W" --ignore-scripts --no-audit --no-fund --save-exact "${PACKAGES[@]}" >"$W/install.log" 2>&1 ||
    die "npm failed: $W/install.log"
  mkdir "$W/bin"
  # Claude Code's install script would only put this program in place of its launcher.
  for program in "$W"/node_modules/@anthropic-ai/claude-code-linux-{x64,arm64}/claude; do
    [ ! -x "$program" ] || ln -sf "$program" "$W/bin/claude"
  done
  [ -x "$W/bin/claude" ] || die "npm installed no Claude Code for this machine: $W/install.log"
  ln -s "$W"/node_modules/.bin/{codex,mcp-inspector} "$(command -v node)" "$W/bin/"
  echo "${PACKAGES[*]}" >"$W/installed"
}

# These two are installed apart, without the optional packages in which the first two have their programs.
install_others() {
  rm -rf "$W/others"
  npm install --prefix "$W/others" --ignore-scripts --omit=optional --no-audit --no-fund --save-exact "${OTHERS[@]}" >"$W/install.log" 2>&1 ||
    die "npm failed: $W/install.log"
  echo "${OTHERS[*]}" >"$W/others/installed"
}

up() {
  mkdir -p "$W"; exec 9>"$W/lock"; flock 9
  [ "$(cat "$W/installed" 2>/dev/null)" = "${PACKAGES[*]}" ] || install
  [ "$(cat "$W/others/installed" 2>/dev/null)" = "${OTHERS[*]}" ] || install_others
  ln -sf "$W"/others/node_modules/{.bin/gemini,"$OPENCODE/bin/opencode"} "$W/bin/"
  echo "export TEST_CLIENTS='$W/bin'"
}

case ${1:-up} in
  up) up ;;
  down) ;;
  *) die "usage: up|down" ;;
esac
