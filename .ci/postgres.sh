#!/bin/bash
# A real PostgreSQL for tests (root, Debian 12), on loopback.
#   postgres.sh up [DIR]     install and start; prints `export TEST_DATABASE=...`
#   postgres.sh kill [DIR]   stop as in a crash
#   postgres.sh down [DIR]   stop; the data stays in DIR/data
# DIR defaults to sbx-postgres in the temporary folder, and PORT to 15439.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin
SELF=$(realpath "$0")
W=$(realpath -m "${2:-${TMPDIR:-/tmp}/sbx-postgres}")
L=$W
PORT=${PORT:-15439}

# shellcheck source=.ci/lib.sh
. "${SELF%/*}/lib.sh"

pg() { # PROGRAM ARGUMENT...
  local bins=(/usr/lib/postgresql/*/bin)
  (cd / && runuser -u postgres -- "${bins[-1]}/$1" "${@:2}" 9>&-)
}
running() { [ -d "$W/data" ] && pg pg_ctl -D "$W/data" status >/dev/null; }

up() {
  apt_need postgresql
  if [ ! -e "$W/data/PG_VERSION" ]; then
    install -d -o postgres -m 700 "$W/data"
    pg initdb -A trust -N -E UTF8 --locale=C.UTF-8 -D "$W/data" >"$W/initdb.log" 2>&1 || die "initdb failed: $W/initdb.log"
  fi
  # -F turns fsync off: tests kill clients, never the machine.
  running || pg pg_ctl -D "$W/data" -l "$W/data/log" -w -o "-h 127.0.0.1 -p $PORT -k $W/data -F -N 300" start >/dev/null </dev/null ||
    die "the database did not start: $W/data/log"
  echo "export TEST_DATABASE='postgres://postgres@127.0.0.1:$PORT/postgres?sslmode=disable'"
}

[ "$(id -u)" = 0 ] || die "needs root"
mkdir -p "$W"; exec 9>"$W/lock"; flock 9
case ${1:-} in
  up) up ;;
  kill) ! running || pg pg_ctl -D "$W/data" -m immediate -w stop >/dev/null ;;
  down) ! running || pg pg_ctl -D "$W/data" -m fast -w stop >/dev/null ;;
  *) die "usage: up|kill|down [DIR]" ;;
esac
