# shellcheck shell=bash
# Functions that the scripts of this folder share. Some expect W, the service's folder, and L, the folder for logs.

TOOLS=${TOOLS:-/var/tmp/sandbox-mcp-tools} # holds what is not installed from Debian

die() { echo "${0##*/}: $*" >&2; exit 1; }
await() { # SECONDS COMMAND...
  local end=$((SECONDS + $1)); shift
  until "$@" >/dev/null 2>&1; do ((SECONDS < end)) || return 1; sleep 0.1; done
}

# A recorded PID counts only while its start time matches, so a reused PID is never signalled.
started() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }
record() { echo "$2 $(started "$2")" >"$W/$1.pid"; } # NAME PID
alive() { [ -s "$W/$1.pid" ] && read -r PID T <"$W/$1.pid" && [ -n "$T" ] && [ "$(started "$PID")" = "$T" ]; } # NAME; sets PID
gone() { ! alive "$1"; }

apt_update() { # waits out another apt's lock; any other failure is final
  local out n
  for ((n = 0; n < 60; n++)); do out=$(LC_ALL=C apt-get update 2>&1) && return; [[ $out = *"Could not get lock"* ]] || break; sleep 2; done
  echo "$out"; return 1
}
# The scripts run side by side, so these two take turns. Each returns at once if it has nothing to install.
apt_need() { # PACKAGE...
  local p miss=()
  for p; do [ "$(dpkg-query -Wf '${db:Status-Status}' "$p" 2>/dev/null)" = installed ] || miss+=("$p"); done
  ((${#miss[@]})) || return 0
  [ -x /usr/sbin/policy-rc.d ] || [ ! -d /run/systemd/system ] || die "install these yourself (apt would start their services): ${miss[*]}"
  mkdir -p "$TOOLS"
  (
    flock 8
    [ -n "$(find "$TOOLS/apt.updated" -mmin -60 2>/dev/null)" ] || { apt_update && touch "$TOOLS/apt.updated"; } || exit
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 -o Dpkg::Options::=--force-unsafe-io \
      install -y --no-install-recommends "${miss[@]}" 8>&-
  ) 8>"$TOOLS/apt.lock" >"$L/apt.log" 2>&1 || { tail -n 20 "$L/apt.log" >&2; die "apt failed: $L/apt.log"; }
}
conda_need() { # FOLDER PACKAGE...: installs from conda-forge, with the programs in FOLDER/bin
  [ "$(cat "$1/installed" 2>/dev/null)" != "${*:2}" ] || return 0
  mkdir -p "$TOOLS"
  flock "$TOOLS/conda.lock" micromamba create -q -y -p "$1" -c conda-forge "${@:2}" >&2 || die "micromamba could not install ${*:2}"
  echo "${*:2}" >"$1/installed"
}
npm_need() { # FOLDER PACKAGE...: installs from npm, with a Node of their own in FOLDER/node/bin
  [ "$(cat "$1/installed" 2>/dev/null)" != "${*:2}" ] || return 0
  conda_need "$1/node" nodejs=24
  PATH=$1/node/bin:$PATH npm install --prefix "$1" --ignore-scripts --no-audit --no-fund --silent "${@:2}" >&2 || die "npm could not install ${*:2}"
  echo "${*:2}" >"$1/installed"
}

private_run_and_sys() { # in new mount and network namespaces
  mount -t tmpfs tmpfs /run
  mkdir /run/sys # a fresh sysfs, so /sys/class/net shows this namespace
  mount -t sysfs sysfs /run/sys; mount --rbind /sys/fs/cgroup /run/sys/fs/cgroup; mount --move /run/sys /sys
}

cap_memory() { # CGROUP: containers live outside the caller's cgroup, so cap them together
  [ -d /sys/fs/cgroup/memory ] || return 0
  mkdir -p "/sys/fs/cgroup/memory/$1"
  echo "${MEMORY_CAP:-4G}" >"/sys/fs/cgroup/memory/$1/memory.limit_in_bytes"
}
remove_cgroup() { # CGROUP
  local d
  for d in /sys/fs/cgroup/"$1" /sys/fs/cgroup/*/"$1"; do
    [ ! -d "$d" ] || await 10 find "$d" -depth -type d -delete || die "cgroup $d is still busy"
  done
}

busybox_root() { # FOLDER: fills it with the files of localhost/busybox:test
  local applet
  mkdir -p "$1"/{bin,etc,root}; mkdir -m 1777 "$1/tmp"
  cp /bin/busybox "$1/bin/"
  for applet in $(/bin/busybox --list); do [ -e "$1/bin/$applet" ] || ln -s busybox "$1/bin/$applet"; done
  printf 'root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n' >"$1/etc/passwd"
}
