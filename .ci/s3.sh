#!/bin/bash
# A real S3 server for tests (SeaweedFS from conda-forge), on loopback, with the bucket `test`.
#   s3.sh up [DIR]     install and start; prints exports of TEST_BLOBS and the two static keys
#   s3.sh kill [DIR]   stop as in a crash, and keep the data
#   s3.sh down [DIR]   stop, and delete the data
# DIR defaults to sbx-s3 in the temporary folder. It takes PORT (19433), the next three, and each plus 10000.
set -euo pipefail
SELF=$(realpath "$0")
W=$(realpath -m "${2:-${TMPDIR:-/tmp}/sbx-s3}")
L=$W
PORT=${PORT:-19433}
ENDPOINT=http://127.0.0.1:$((PORT + 3))
KEY=test SECRET=testsecret

# shellcheck source=.ci/lib.sh
. "${SELF%/*}/lib.sh"
PREFIX=$TOOLS/seaweedfs

request() { # PATH CURL-ARGUMENT...
  curl -fsS -m 5 --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 --user "$KEY:$SECRET" \
    -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "$ENDPOINT/$1" "${@:2}"
}
writable() { { request test -I || request test -X PUT; } && request test/ready -X PUT -d ready; }

up() {
  command -v curl >/dev/null || apt_need curl
  conda_need "$PREFIX" seaweedfs=4.18
  if ! alive weed; then
    local d=$W/data
    mkdir -p "$d"
    env -i AWS_ACCESS_KEY_ID=$KEY AWS_SECRET_ACCESS_KEY=$SECRET setsid "$PREFIX/bin/weed" -logdir="$d" server -dir="$d" \
      -ip=127.0.0.1 -master.peers=none -master.port="$PORT" -volume.port=$((PORT + 1)) -filer.port=$((PORT + 2)) \
      -s3 -s3.port=$((PORT + 3)) -s3.port.iceberg=0 -master.volumeSizeLimitMB=64 -volume.max=100 -volume.preStopSeconds=0 \
      -filer.localSocket="$d/f.sock" -s3.localSocket="$d/s.sock" </dev/null >"$W/weed.log" 2>&1 9>&- &
    record weed $!
  fi
  await 60 writable || { tail -n 20 "$W/weed.log" >&2; down; die "the server did not start"; }
  echo "export TEST_BLOBS='s3://test?endpoint=$ENDPOINT' AWS_ACCESS_KEY_ID=$KEY AWS_SECRET_ACCESS_KEY=$SECRET"
}

crash() { if alive weed; then kill -KILL "$PID"; await 10 gone weed; fi; }

down() {
  crash # It needs 30 s to obey SIGTERM, and its data is not kept.
  rm -rf "$W/weed.pid" "$W/data"
}

mkdir -p "$W"; exec 9>"$W/lock"; flock 9
case ${1:-} in
  up) up ;;
  kill) crash ;;
  down) down ;;
  *) die "usage: up|kill|down [DIR]" ;;
esac
