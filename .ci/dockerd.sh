#!/bin/bash
# A real Docker engine for tests (root, Debian 12), in its own network, mount, PID, UTS and IPC namespaces.
#   dockerd.sh up [DIR]        install, start, import localhost/busybox:test; prints `export DOCKER_HOST=...`
#                              with no DIR, also a second engine that has gVisor, and Podman, in DIR-2
#   dockerd.sh down [DIR]      stop, the second too; images and (stopped) containers stay in DIR/data
#   dockerd.sh restart [DIR]   restart dockerd alone (LIVE_RESTORE=true at `up` keeps containers running)
#   dockerd.sh devimage [DIR]  build localhost/dev:test (bash, git, python3) from the machine's apt sources
#   dockerd.sh netns [DIR]     print the namespace's path, for `nsenter --net=PATH CMD`
# DIR defaults to $DOCKERD_DIR, then sbx-docker in the temporary folder. Keep it short: socket paths hold 107 bytes.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin
SELF=$(realpath "$0")
W=$(realpath -m "${2:-${DOCKERD_DIR:-${TMPDIR:-/tmp}/sbx-docker}}")
L=$W
CG=sbx-docker-$(printf %s "$W" | sha256sum | cut -c1-8) # our own cgroup; no other is touched
export DOCKER_HOST=unix://$W/docker.sock DOCKER_CONFIG=$W/cli
unset DOCKER_CONTEXT DOCKER_TLS_VERIFY

# shellcheck source=.ci/lib.sh
. "${SELF%/*}/lib.sh"

inner() { # child of the new PID namespace's init
  cd "$W" # Podman's monitor drops files where it starts
  private_run_and_sys
  mount --make-rshared / # shared only among our own children: unshare made it private first
  ip link set lo up
  containerd --config "$W/containerd.toml" >>"$W/containerd.log" 2>&1 &
  await 20 test -S "$W/exec/containerd.sock"
  if [ -e "$W/podman.conf" ]; then
    CONTAINERS_CONF=$W/podman.conf podman --root "$W/podman" --runroot /run/podman-storage --storage-driver overlay \
      system service --time 0 "unix://$W/podman.sock" >>"$W/podman.log" 2>&1 &
  fi
  while :; do
    dockerd --config-file "$W/daemon.json" >>"$W/dockerd.log" 2>&1 || true
    [ -e "$W/exec/again" ] || break
    rm "$W/exec/again"
  done
}
term_dockerd() { # docker.pid is a PID of the inner namespace, so signal it from there
  nsenter --pid="/proc/$PID/ns/pid_for_children" sh -c 'kill "$(cat "$1")"' - "$W/exec/docker.pid"
}

up() {
  apt_need docker.io busybox-static iproute2 tini
  if ! alive ns; then
    down
    mkdir -p "$W/exec" "$W/data"
    cat >"$W/containerd.toml" <<E
version = 2
root = "$W/containerd"
state = "/run/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
grpc.address = "$W/exec/containerd.sock"
E
    local runtimes= # gVisor, if installed; Debian's cannot set up networking on every kernel
    if [ -x /usr/bin/runsc ]; then runtimes='"runsc": {"path": "/usr/bin/runsc", "runtimeArgs": ["--network=none"]}'; fi
    cat >"$W/daemon.json" <<E
{"data-root": "$W/data", "exec-root": "$W/exec", "pidfile": "$W/exec/docker.pid", "hosts": ["$DOCKER_HOST"],
 "containerd": "$W/exec/containerd.sock", "deprecated-key-path": "$W/key.json", "cgroup-parent": "/$CG",
 "storage-driver": "overlay2", "dns": ["127.0.0.1"], "live-restore": ${LIVE_RESTORE:-false}, "runtimes": {$runtimes}}
E
    cap_memory "$CG"
    env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin setsid unshare --net --mount --uts --ipc --pid --fork --kill-child --mount-proc \
      tini -- bash "$SELF" _inner "$W" </dev/null >"$W/ns.log" 2>&1 9>&- &
    record ns $!
  fi
  await 60 docker version || { tail -n 20 "$W"/{ns,dockerd}.log >&2; down; die "the engine did not start"; }
  if ! docker image inspect localhost/busybox:test >/dev/null 2>&1; then
    local r=$W/rootfs
    rm -rf "$r"; busybox_root "$r"
    tar -C "$r" -c . | docker import -c 'ENV PATH=/bin' -c 'CMD ["sh"]' - localhost/busybox:test >/dev/null
    rm -rf "$r"
  fi
  echo "export DOCKER_HOST=$DOCKER_HOST"
}

with_podman() { # `up`, and Podman's Docker-compatible socket in the same namespaces
  apt_need podman runsc
  cat >"$W/podman.conf" <<E
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"] # Podman's own are above what a machine may grant
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
[network]
network_config_dir = "$W/podman-networks"
E
  up >/dev/null
  local podman=unix://$W/podman.sock
  await 60 docker -H "$podman" version || die "Podman did not start: $W/podman.log"
  docker -H "$podman" image inspect localhost/busybox:test >/dev/null 2>&1 || docker save localhost/busybox:test | docker -H "$podman" load >/dev/null
  echo "export SANDBOX_MCP_TEST_DOCKER=$DOCKER_HOST SANDBOX_MCP_TEST_PODMAN=$podman"
}

down() {
  if alive ns; then
    # Stop containers first, or dockerd waits 10 s for each PID 1 that ignores SIGTERM.
    timeout 20 docker ps -q 2>/dev/null | xargs -r timeout 30 docker kill >/dev/null 2>&1 || true
    term_dockerd 2>/dev/null || true
    # When the namespace's init ends, the kernel ends every process in it and drops its mounts and links.
    await 20 gone ns || { kill -KILL "$PID"; await 10 gone ns; }
  fi
  rm -rf "$W/ns.pid" "$W"/{docker,podman}.sock "$W/exec"
  remove_cgroup "$CG"
}

[ "${1:-}" != _inner ] || { inner; exit; }
[ "$(id -u)" = 0 ] || die "needs root"
mkdir -p "$W"; exec 9>"$W/lock"; flock 9
case ${1:-} in
  up) up; [ $# -gt 1 ] || "$SELF" _podman "$W-2" 9>&- ;;
  _podman) with_podman ;;
  down) down; [ ! -d "$W-2" ] || "$SELF" down "$W-2" 9>&- ;;
  restart)
    alive ns || die "not running"
    touch "$W/exec/again"; term_dockerd
    await 60 test ! -e "$W/exec/again" && await 60 docker version || die "no restart: $W/dockerd.log" ;;
  devimage)
    alive ns || die "not running"
    docker image inspect localhost/dev:test >/dev/null 2>&1 && exit
    apt_need mmdebstrap
    shopt -s nullglob
    src=(); for f in /etc/apt/sources.list /etc/apt/sources.list.d/*.{list,sources}; do [ ! -s "$f" ] || src+=("$f"); done
    TMPDIR=$W unshare --mount mmdebstrap --mode=root --variant=essential --include=bash,git,python3,ca-certificates,procps \
      --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
      --customize-hook='rm -rf "$1"/etc/apt/sources.list* "$1"/etc/resolv.conf' \
      bookworm "$W/dev.tar" "${src[@]}" >"$W/mmdebstrap.log" 2>&1 </dev/null || die "mmdebstrap failed: $W/mmdebstrap.log"
    docker import -c 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' -c 'CMD ["bash"]' "$W/dev.tar" localhost/dev:test >/dev/null
    rm "$W/dev.tar" ;;
  netns) alive ns || die "not running"; echo "/proc/$PID/ns/net" ;;
  *) die "usage: up|down|restart|devimage|netns [DIR]" ;;
esac
