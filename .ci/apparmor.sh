#!/bin/bash
# An apparmor_parser of version 4, as Ubuntu 24.04 has. Debian 12's is too old, so this unpacks that of Debian 13 with its
# C library. Nothing is installed in the system, and the tests load no profile into the kernel.
#   apparmor.sh up     unpack; prints an export of SANDBOX_MCP_TEST_APPARMOR, the program's path
#   apparmor.sh down   nothing runs, so this does nothing
set -euo pipefail

# shellcheck source=.ci/lib.sh
. "$(dirname "$0")/lib.sh"
W=$TOOLS/apparmor

unpack() {
  local package libraries
  rm -rf "$W"
  mkdir -p "$W"/{sources,lists/partial,root}
  cd "$W"
  # The first entry is the main archive. The one for security updates has other suites.
  sed -E '/^$/q; s/^Suites:.*/Suites: trixie/' /etc/apt/sources.list.d/debian.sources >sources/debian.sources
  local apt=(apt-get -qq -o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=$W/sources" -o "Dir::State::Lists=$W/lists"
    -o "Dir::Cache=$W" -o Dir::State::Status=/dev/null -o APT::Sandbox::User=root)
  "${apt[@]}" update
  "${apt[@]}" download apparmor libc6
  for package in *.deb; do dpkg-deb --extract "$package" root; done
  rm -rf lists ./*.deb ./*.bin
  libraries=$(echo "$W"/root/usr/lib/*-linux-gnu)
  cat >parser <<END
#!/bin/sh
exec $(echo "$libraries"/ld-linux*) --library-path $libraries $W/root/usr/sbin/apparmor_parser \\
  --config-file /dev/null --base $W/root/etc/apparmor.d --kernel-features $W/root/etc/apparmor.d/abi/4.0 --skip-kernel-load --skip-cache "\$@"
END
  chmod +x parser
}

case ${1:-} in
  up) [ -x "$W/parser" ] || unpack >&2; echo "export SANDBOX_MCP_TEST_APPARMOR='$W/parser'" ;;
  down) ;;
  *) die "usage: up|down" ;;
esac
