#!/bin/bash
# Builds the release, installs it from the Linux archive and from a git URL, and runs the main job with each.
#   release.sh         builds the program only for this machine, and checks its types for the other platforms.
#                      Their archives and packages are made and checked with an empty program in its place.
#   release.sh --all   builds the program for every platform
# It installs goreleaser and actionlint from conda-forge into $TOOLS, unless PATH has them. The git URL gives HEAD.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
export CGO_ENABLED=0

# shellcheck source=.ci/lib.sh
. .ci/lib.sh

step() { echo "== $* (at $SECONDS s)"; }

[[ $* = "" || $* = --all ]] || die "usage: release.sh [--all]"
PATH=$PATH:$TOOLS/release/bin
hash goreleaser actionlint 2>/dev/null || conda_need "$TOOLS/release" goreleaser=2.11.2 actionlint=1.7.12
arch=$(go env GOHOSTARCH)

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

macs=(arm64 amd64)
if [ $# = 0 ]; then
  step "Check the types for other platforms"
  macs=(arm64)
  export SKIP_INTEL_MAC=1
  go run ./test/cmd/typecheck ./cmd/sandbox-mcp darwin/arm64 "linux/$([ "$arch" = amd64 ] && echo arm64 || echo amd64)"
  # GoReleaser finds this go first. The last argument of its `go build` is the package.
  mkdir "$away/bin"
  echo 'package main; func main() {}' >"$away/empty.go"
  cat >"$away/bin/go" <<E
#!/bin/bash
[[ \$1 != build || \$GOOS/\$GOARCH = linux/$arch ]] || set -- "\${@:1:\$#-1}" "$away/empty.go"
exec "$(command -v go)" "\$@"
E
  chmod +x "$away/bin/go"
fi

step "Build"
actionlint
# The check wants a remote to name the release by, which a checkout need not have. It contacts none.
GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=remote.origin.url GIT_CONFIG_VALUE_0=https://example.com/owner/sandbox-mcp.git goreleaser check
PATH=$away/bin:$PATH goreleaser release --snapshot --clean --parallelism 1
go build -o "$away/basic" ./examples/basic
version=$(sed -E 's/.*"version":"([^"]+)".*/\1/' dist/metadata.json)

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
dpkg-deb --control dist/sandbox-mcp_*_"$arch".deb "$away/deb/DEBIAN"
cmp deploy/deb/apparmor-profile "$away/deb/usr/share/sandbox-mcp/apparmor-profile"
for script in postinst postrm; do cmp "deploy/deb/$script" "$away/deb/DEBIAN/$script"; done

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
# Nobody must take an archive with the empty program for a release.
[ $# -gt 0 ] || rm -rf dist
step "Done"
