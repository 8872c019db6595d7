#!/usr/bin/env bash
# Prints the statement coverage of each package and of the product, over the tests and every run of the
# binary that they make: servers, commands and guests. It fails if a test does, or below the floor.
# usage: .ci/coverage.sh [ARGUMENT of go test...]   the default is ./...; PROFILE names a file for the profile
set -euo pipefail
cd "$(dirname "$0")/.."
export CGO_ENABLED=0
floor=80

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
mkdir -m 1777 "$work/counters" # Some tests run the binary as another user.
profile=${PROFILE:-$work/profile}

# What only serves tests and measurements is not counted.
product=$(go list -deps ./cmd/sandbox-mcp | grep '^sandbox-mcp/' | paste -sd,)
go build -tags coverage -cover -covermode=atomic -coverpkg="$product" -o "$work/instrumented" ./cmd/sandbox-mcp
chmod 755 "$work/instrumented"

# go test gives each test program a GOCOVERDIR of its own and discards it, so env overrides that.
failed=0
SANDBOX_MCP_TEST_BINARY=$work/instrumented go test -count=1 -cover -covermode=atomic -coverpkg="$product" \
  -exec "env GOCOVERDIR=$work/counters" "${@:-./...}" -args -test.gocoverdir="$work/counters" |
  sed 's/coverage: .*//' || failed=1

# A process that a test killed may have left half a file.
find "$work/counters" -name 'tmp.*' -delete
go tool covdata textfmt -i="$work/counters" -o "$profile"
awk -v floor=$floor '
  NR > 1 { size[$1] = $2; if ($3 > 0) hit[$1] = 1 }
  END {
    for (block in size) {
      package = block; sub(/\/[^\/]*$/, "", package)
      all[package] += size[block]; total += size[block]
      if (block in hit) { met[package] += size[block]; covered += size[block] }
    }
    for (package in all) if (all[package]) printf "%5.1f%%  %s\n", 100 * met[package] / all[package], package | "sort -k2"
    close("sort -k2")
    printf "%5.1f%%  total, of %d statements\n", 100 * covered / total, total
    exit 100 * covered / total <= floor
  }' "$profile"
exit $failed
