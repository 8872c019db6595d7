#!/bin/bash
# Builds the release, installs it from the Linux archive and from a git URL, and runs the main job with each.
#   release.sh         leaves out macOS on amd64, to save a cross-build
#   release.sh --all   builds every archive
# It takes goreleaser and actionlint from PATH, or else installs conda-forge's into $TOOLS. The git URL gives HEAD.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
export CGO_ENABLED=0

die() { echo "release.sh: $*" >&2; exit 1; }
step() { echo "== $* (at $SECONDS s)"; }

macs=(arm64)
case ${1:-} in
  --all) macs+=(amd64) ;;
  "") export SKIP_INTEL_MAC=1 ;;
  *) die "usage: release.sh [--all]" ;;
esac

tools=${TOOLS:-/var/tmp/sandbox-mcp-tools}/release
PATH=$PATH:$tools/bin
hash goreleaser actionlint 2>/dev/null || micromamba create -q -y -p "$tools" -c conda-forge goreleaser=2.11.2 actionlint=1.7.12

away=$(mktemp -d)
trap 'rm -rf "$away"' EXIT

built_for() { # FILE OS ARCH
  local settings
  settings=$(go version -m "$1")
  [[ -x $1 && $settings = *"GOOS=$2"* && $settings = *"GOARCH=$3"* && $settings = *CGO_ENABLED=0* ]] ||
    die "$1 is not a static program for $2/$3"
}

main_job() { # PROGRAM
  (cd "$away" && XDG_CONFIG_HOME=$away/config ./basic -server "$1" >job.log 2>&1) || { cat "$away/job.log"; die "the main job failed with $1"; }
  tail -n 1 "$away/job.log"
}

step "Build"
actionlint
# The check wants a remote to name the release by, which a checkout need not have. It contacts none.
GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=remote.origin.url GIT_CONFIG_VALUE_0=https://example.com/owner/sandbox-mcp.git goreleaser check
goreleaser release --snapshot --clean --parallelism 1
go build -o "$away/basic" ./examples/basic
version=$(sed -E 's/.*"version":"([^"]+)".*/\1/' dist/metadata.json)
arch=$(go env GOHOSTARCH)

step "Check what was built"
(cd dist && sha256sum --check --strict checksums.txt)
for target in linux_{amd64,arm64} "${macs[@]/#/darwin_}"; do
  name=sandbox-mcp_${version}_$target
  grep -qF "$name.tar.gz" dist/checksums.txt || die "$name.tar.gz has no checksum"
  tar -xzf "dist/$name.tar.gz" -C "$away"
  built_for "$away/$name/sandbox-mcp" "${target%_*}" "${target#*_}"
  if [[ $target = darwin_* ]]; then
    for guest in amd64 arm64; do built_for "$away/$name/sandbox-mcp-guest-linux-$guest" linux $guest; done
  fi
done
dpkg-deb --extract dist/sandbox-mcp_*_"$arch".deb "$away/deb"

step "Install from the archive"
install -D "$away/sandbox-mcp_${version}_linux_$arch/sandbox-mcp" "$away/archive/sandbox-mcp"
cmp "$away/archive/sandbox-mcp" "$away/deb/usr/bin/sandbox-mcp"
[[ $("$away/archive/sandbox-mcp" version) = "sandbox-mcp $version "* ]] || die "the program does not say that it is $version"
main_job "$away/archive/sandbox-mcp"

step "Install from a git URL"
git clone --quiet "file://$checkout" "$away/source"
GOBIN=$away/git go -C "$away/source" install ./cmd/sandbox-mcp
rm -rf "$away/source"
main_job "$away/git/sandbox-mcp"
step "Done"
