#!/bin/bash
# A real Kubernetes cluster for tests (root, Debian 12, cgroup v1), in its own namespaces; each node has its own too.
#   kube.sh up [DIR]              install, start an empty cluster of $NODES nodes (default 1) holding the image
#                                 localhost/busybox:test; prints `export KUBECONFIG=... KUBE_DIR=... PATH=...`
#   kube.sh down [DIR]            stop it and delete its state (logs stay in DIR/log)
#   kube.sh import DIR FILE.tar   load a `docker save` archive into every node
#   kube.sh netns [DIR]           print the namespace's path: `nsenter --net=PATH CMD` reaches pod addresses
#   kube.sh close DIR IP CHAIN...  stand in for a network plugin: the pod with that address loses its INPUT or OUTPUT
# DIR defaults to $KUBE_DIR, then sbx-kube in the temporary folder. Keep it short: socket paths hold 107 bytes.
# The API server is relayed to 127.0.0.1:$KUBE_PORT (16443). Programs go to $KUBE_TOOLS (DIR/tools).
set -euo pipefail
SELF=$(realpath "$0")
W=$(realpath -m "${2:-${KUBE_DIR:-${TMPDIR:-/tmp}/sbx-kube}}")
S=$W/state L=$W/log
NODES=${NODES:-1} KUBE_PORT=${KUBE_PORT:-16443} KUBE_TOOLS=${KUBE_TOOLS:-$W/tools}
VERSION=1.34.3
CG=sbx-kube-$(printf %s "$W" | sha256sum | cut -c1-8) # our own cgroup; no other is touched
NET=10.200.0 PODS=10.201 SERVICES=10.202.0            # exist only inside our namespaces
export PATH=$KUBE_TOOLS/bin:$PATH:/usr/sbin:/sbin KUBECONFIG=$W/kubeconfig KUBECACHEDIR=$S/cache

# shellcheck source=.ci/lib.sh
. "${SELF%/*}/lib.sh"

spawn() {
  local name=$1; shift
  env -i PATH="$KUBE_TOOLS/bin:/usr/sbin:/usr/bin:/sbin:/bin" NODES="$NODES" KUBE_TOOLS="$KUBE_TOOLS" setsid "$@" </dev/null >"$L/$name.log" 2>&1 9>&- &
  record "$name" $!
}

kubeconfig() { # SERVER
  cat <<E
{"apiVersion": "v1", "kind": "Config", "current-context": "test",
 "clusters": [{"name": "test", "cluster": {"server": "$1", "certificate-authority": "$S/ca.crt"}}],
 "users": [{"name": "admin", "user": {"client-certificate": "$S/admin.crt", "client-key": "$S/admin.key"}}],
 "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}]}
E
}
cert() { # NAME SUBJECT [openssl options]
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -keyout "$S/$1.key" -out "$S/$1.crt" -subj "${@:2}" 2>>"$L/openssl.log"
}
image() { # NAME ROOTFS CMD_JSON: writes $S/NAME.tar in `docker save` format, with no Docker
  local d=$S/img-$1; mkdir "$d"
  tar -C "$2" -cf "$d/layer.tar" .
  printf '{"architecture":"%s","os":"linux","config":{"Env":["PATH=/bin"],"Cmd":%s},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
    "$(dpkg --print-architecture)" "$3" "$(sha256sum "$d/layer.tar" | cut -c1-64)" >"$d/config.json"
  printf '[{"Config":"config.json","RepoTags":["localhost/%s:test"],"Layers":["layer.tar"]}]' "$1" >"$d/manifest.json"
  tar -C "$d" -cf "$S/$1.tar" manifest.json config.json layer.tar
}
prepare() {
  local leaf=(-CA "$S/ca.crt" -CAkey "$S/ca.key" -addext basicConstraints=CA:FALSE) san=IP:127.0.0.1,IP:$NET.1,IP:$SERVICES.1 i
  for ((i = 1; i <= NODES; i++)); do san+=,IP:$NET.$((10 + i)); done
  cert ca /CN=test-ca
  cert server /CN=server "${leaf[@]}" -addext "subjectAltName=$san,DNS:kubernetes.default.svc"
  cert admin /O=system:masters/CN=admin "${leaf[@]}"
  openssl genrsa -out "$S/sa.key" 2048 2>>"$L/openssl.log"
  kubeconfig "https://$NET.1:6443" >"$S/kubeconfig"
  kubeconfig "https://127.0.0.1:$KUBE_PORT" >"$W/kubeconfig"
  mkdir -p "$S/pause"
  cp "$(command -v catatonit)" "$S/pause/pause"
  image pause "$S/pause" '["/pause","-P"]'
  busybox_root "$S/busybox"
  image busybox "$S/busybox" '["sh"]'
}

control() { # child of the new PID namespace's init
  # By default the whole cluster would get the CPU of one process, and starve beside a build.
  local cpu=/sys/fs/cgroup/cpu/$CG
  mkdir -p "$cpu/control"; echo 8192 | tee "$cpu/cpu.shares" >"$cpu/control/cpu.shares"; echo 0 >"$cpu/control/cgroup.procs"
  mount -t tmpfs tmpfs /run
  ip link set lo up
  ip link add br0 type bridge; ip addr add "$NET.1/24" dev br0; ip link set br0 up
  sysctl -qw net.ipv4.ip_forward=1
  etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 >"$L/etcd.log" 2>&1 &
  kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address="$NET.1" --service-cluster-ip-range="$SERVICES.0/24" \
    --tls-cert-file="$S/server.crt" --tls-private-key-file="$S/server.key" --client-ca-file="$S/ca.crt" --authorization-mode=RBAC \
    --service-account-issuer=https://kubernetes.default.svc --service-account-key-file="$S/sa.key" --service-account-signing-key-file="$S/sa.key" \
    --kubelet-client-certificate="$S/admin.crt" --kubelet-client-key="$S/admin.key" --kubelet-certificate-authority="$S/ca.crt" \
    --kubelet-preferred-address-types=InternalIP >"$L/apiserver.log" 2>&1 &
  socat "UNIX-LISTEN:$S/api.sock,fork,mode=600" TCP:127.0.0.1:6443,nodelay 2>/dev/null &
  local i
  for ((i = 1; i <= NODES; i++)); do
    ip netns add "n$i"
    ip link add "n$i" type veth peer name eth0 netns "n$i"; ip link set "n$i" master br0 up
    ip route add "$PODS.$i.0/24" via "$NET.$((10 + i))"
    nsenter --net="/run/netns/n$i" unshare --mount --uts bash "$SELF" _node "$W" "$i" >"$L/node$i.log" 2>&1 &
  done
  await 60 kubectl --kubeconfig "$S/kubeconfig" get --raw /readyz
  touch "$S/api.ready"
  kube-controller-manager --kubeconfig="$S/kubeconfig" --leader-elect=false --secure-port=0 --root-ca-file="$S/ca.crt" \
    --service-account-private-key-file="$S/sa.key" --flex-volume-plugin-dir="$S/flex" >"$L/controller-manager.log" 2>&1 &
  kube-scheduler --kubeconfig="$S/kubeconfig" --leader-elect=false --secure-port=0 >"$L/scheduler.log" 2>&1 &
  wait
}

node() { # in the node's own network, mount and UTS namespaces
  local i=$1 N=$S/n$1 ip=$NET.$((10 + $1)) kv d
  mkdir -p "$N"/{cni,varlib,varlog}
  hostname "node$i"
  private_run_and_sys
  mount --bind "$N/varlib" /var/lib; mount --bind "$N/varlog" /var/log # kubelet and CNI have fixed paths there
  # kubelet would write these machine-wide settings: show it private copies instead.
  for kv in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    d=/run/sysctl.${kv//\//.}; echo "${kv#*=}" >"$d"; mount --bind "$d" "/proc/sys/${kv%=*}"
  done
  mount --make-rshared / # shared only among our own children: unshare made it private first
  ip link set lo up; ip addr add "$ip/24" dev eth0; ip link set eth0 up
  ip route add "$PODS.0.0/16" via "$NET.1"; ip route add "$SERVICES.0/24" via "$NET.1" # no default route
  for d in /sys/fs/cgroup/*/; do mkdir -p "$d$CG/n$i"; done
  cat >"$N/cni/10-pods.conflist" <<E
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
 "ipam": {"type": "host-local", "ranges": [[{"subnet": "$PODS.$i.0/24"}]], "routes": [{"dst": "0.0.0.0/0"}]}}]}
E
  cat >"$N/containerd.toml" <<E
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
grpc.address = "$N/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
restrict_oom_score_adj = true # root in a container may lack CAP_SYS_RESOURCE
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$N/cni"}
E
  cat >"$N/kubelet.yaml" <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$N/containerd.sock
authentication: {x509: {clientCAFile: $S/ca.crt}}
tlsCertFile: $S/server.crt
tlsPrivateKeyFile: $S/server.key
cgroupDriver: cgroupfs
cgroupRoot: /$CG/n$i
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
resolvConf: ""
volumePluginDir: $N/flex
imageGCHighThresholdPercent: 100 # a collected image could not be pulled again
evictionHard: {memory.available: 100Mi}
nodeStatusUpdateFrequency: 2s
E
  containerd --config "$N/containerd.toml" >"$L/containerd$i.log" 2>&1 &
  await 30 test -S "$N/containerd.sock"
  for d in pause busybox; do ctr -a "$N/containerd.sock" -n k8s.io images import "$S/$d.tar"; done
  await 60 test -e "$S/api.ready"
  kubelet --config="$N/kubelet.yaml" --kubeconfig="$S/kubeconfig" --node-ip="$ip" >"$L/kubelet$i.log" 2>&1 &
  # The zeros keep kube-proxy from changing conntrack sizes, which are machine-wide.
  kube-proxy --kubeconfig="$S/kubeconfig" --cluster-cidr="$PODS.0.0/16" --oom-score-adj=0 --conntrack-max-per-core=0 \
    --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0 >"$L/kube-proxy$i.log" 2>&1 &
  wait
}

ready() { # every node Ready and untainted, and pods admissible
  [ "$(kubectl --request-timeout=5s get nodes -o jsonpath='{range .items[*]}{.status.conditions[?(@.type=="Ready")].status}{.spec.taints}{"\n"}{end}' | grep -cx True)" -ge "$NODES" ] &&
    kubectl --request-timeout=5s get serviceaccount/default configmap/kube-root-ca.crt
}
up() {
  [ -d /sys/fs/cgroup/memory ] || die "written for cgroup v1 (hybrid)"
  apt_need containerd runc containernetworking-plugins etcd-server iptables iproute2 procps busybox-static catatonit socat openssl
  conda_need "$KUBE_TOOLS" "kubernetes-server=$VERSION" "kubernetes-client=$VERSION"
  if ! alive ns || ! alive relay; then
    down
    [ -z "$(ss -Hltn "sport = :$KUBE_PORT")" ] || die "port $KUBE_PORT is taken: set KUBE_PORT"
    mkdir -m 700 "$S"; prepare
    cap_memory "$CG"
    spawn ns unshare --net --mount --uts --ipc --pid --fork --kill-child --mount-proc catatonit -- bash "$SELF" _control "$W"
    spawn relay socat "TCP-LISTEN:$KUBE_PORT,bind=127.0.0.1,reuseaddr,fork,nodelay" "UNIX-CONNECT:$S/api.sock"
  fi
  await "${KUBE_TIMEOUT:-120}" ready || { down; die "the cluster did not become ready: see $L"; }
  echo "export KUBECONFIG=$KUBECONFIG KUBE_DIR=$W PATH=$KUBE_TOOLS/bin:\$PATH"
}
down() {
  local d
  if alive relay; then kill -- "-$PID"; fi
  # When the namespace's init ends, the kernel ends every process in it and drops its mounts and links.
  if alive ns; then
    for d in $(ps -o pid= --ppid "$PID"); do kill -KILL "$d"; done # unshare's one child: it returns once all are gone
    await 30 gone ns || die "process $PID did not end"
  fi
  remove_cgroup "$CG"
  rm -rf --one-file-system "$S" "$W"/{ns,relay}.pid "$W/kubeconfig"
}

close_pod() { # IP CHAIN...: the rules are in the pod's own network namespace, and go with it
  local ip=$1 pid ns chain; shift
  alive ns || die "not running"
  for pid in $(pgrep -x containerd); do
    [ "$(readlink "/proc/$pid/ns/pid")" = "$(readlink "/proc/$PID/ns/pid_for_children")" ] || continue
    for ns in /proc/"$pid"/root/run/netns/cni-*; do
      nsenter --net="$ns" ip -o -4 addr 2>/dev/null | grep -qF " $ip/" || continue
      for chain; do nsenter --net="$ns" iptables -A "$chain" "$([ "$chain" = INPUT ] && echo -i || echo -o)" eth0 -p tcp --syn ! -s "${ip%.*}.1" -j REJECT; done
      return
    done
  done
  die "no pod has the address $ip"
}

case ${1:-} in _control) control; exit ;; _node) node "$3"; exit ;; esac
[ "$(id -u)" = 0 ] || die "needs root"
mkdir -p "$L"; exec 9>"$W/lock"; flock 9
case ${1:-} in
  up) up ;;
  down) down ;;
  import) alive ns || die "not running"; for s in "$S"/n*/containerd.sock; do ctr -a "$s" -n k8s.io images import "$3" >/dev/null; done ;;
  netns) alive ns || die "not running"; echo "/proc/$PID/ns/net" ;;
  close) close_pod "${@:3}" ;;
  *) die "usage: up|down|netns [DIR], import DIR FILE.tar, or close DIR IP CHAIN..." ;;
esac
