#!/bin/bash
# A real PgBouncer for tests (root, Debian 12), on loopback, in front of the server of postgres.sh.
#   pgbouncer.sh up [DIR]     install and start; prints `export TEST_POOLER=...`
#   pgbouncer.sh down [DIR]   stop
# Its databases `session` and `transaction` have those modes.
# DIR defaults to sbx-pgbouncer in the temporary folder, PORT to 16439, and SERVER_PORT to 15439.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin
SELF=$(realpath "$0")
W=$(realpath -m "${2:-${TMPDIR:-/tmp}/sbx-pgbouncer}")
L=$W
PORT=${PORT:-16439}
SERVER="host=127.0.0.1 port=${SERVER_PORT:-15439} dbname=postgres user=postgres"

# shellcheck source=.ci/lib.sh
. "${SELF%/*}/lib.sh"

listening() { : <>"/dev/tcp/127.0.0.1/$PORT"; }

up() {
  apt_need pgbouncer
  if ! alive pgbouncer; then
    cat >"$W/pgbouncer.ini" <<END
[databases]
session = $SERVER pool_mode=session
transaction = $SERVER pool_mode=transaction
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $PORT
unix_socket_dir =
auth_type = any
default_pool_size = 50
END
    setsid pgbouncer -u nobody "$W/pgbouncer.ini" </dev/null >"$W/pgbouncer.log" 2>&1 9>&- &
    record pgbouncer $!
  fi
  await 10 listening || { tail -n 20 "$W/pgbouncer.log" >&2; down; die "the pooler did not start"; }
  echo "export TEST_POOLER=127.0.0.1:$PORT"
}

down() {
  if alive pgbouncer; then kill "$PID"; await 10 gone pgbouncer; fi
  rm -f "$W/pgbouncer.pid"
}

[ "$(id -u)" = 0 ] || die "needs root"
mkdir -p "$W"; exec 9>"$W/lock"; flock 9
case ${1:-} in
  up) up ;;
  down) down ;;
  *) die "usage: up|down [DIR]" ;;
esac
