#!/bin/sh
# Git's LFS filter for a sandbox without git-lfs. It keeps content where git-lfs does, and fetches nothing.
# usage: lfs clean|smudge PATH
set -e
if command -v git-lfs >/dev/null; then exec git-lfs "$1" -- "$2"; fi

version='version https://git-lfs.github.com/spec/v1'
store=$(git rev-parse --git-common-dir)/lfs
object() { echo "$store/objects/$(echo "$1" | sed 's,^\(..\)\(..\).*,\1/\2/&,')"; }

input=$(mktemp)
trap 'rm -f "$input"' EXIT
cat >"$input"
size=$(($(wc -c <"$input")))
oid=
if [ "$size" -lt 1024 ] && [ "$(head -n 1 "$input" | tr -d '\000')" = "$version" ]; then
	oid=$(sed -n 's/^oid sha256:\([0-9a-f]\{64\}\)$/\1/p' "$input")
fi

if [ "$1" = clean ] && [ -z "$oid" ] && [ "$size" -gt 0 ]; then
	oid=$(sha256sum <"$input")
	oid=${oid%% *}
	file=$(object "$oid")
	if [ ! -f "$file" ]; then
		mkdir -p "${file%/*}" "$store/tmp"
		cat "$input" >"$store/tmp/$oid.$$"
		mv "$store/tmp/$oid.$$" "$file"
	fi
	printf '%s\noid sha256:%s\nsize %s\n' "$version" "$oid" "$size"
elif [ "$1" = clean ] || [ -z "$oid" ]; then
	cat "$input"
elif [ -f "$(object "$oid")" ]; then
	cat "$(object "$oid")"
else
	echo "$2 stays an LFS pointer: its content is not in the repository, and the sandbox has no git-lfs to fetch it." >&2
	cat "$input"
fi
