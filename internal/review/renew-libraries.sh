#!/bin/sh
# Copies the review page's libraries from npm into page/third_party. To upgrade one, change its version here and run this.
set -eu
highlight=11.13.0
diff=10.0.1
# These come beside the common languages that highlight.min.js holds. js/diff/languages.js says which files get which.
languages="cmake dart dockerfile elixir groovy haskell nix powershell protobuf scala"

target=$(cd "$(dirname "$0")" && pwd)/page/third_party
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# fetch PACKAGE@VERSION FOLDER FILE... copies some files of a package, with its licence.
fetch() {
	package=$1 folder=$target/$2
	shift 2
	rm -rf "$work/package" "$folder"
	tar -xzf "$work/$(cd "$work" && npm pack --silent "$package")" -C "$work"
	mkdir -p "$folder"
	for file in LICENSE "$@"; do
		cp "$work/package/$file" "$folder/"
	done
}

# shellcheck disable=SC2046,SC2086 # Each language is a word.
fetch "@highlightjs/cdn-assets@$highlight" highlight.js es/highlight.min.js $(printf 'es/languages/%s.min.js ' $languages)
fetch "diff@$diff" jsdiff dist/diff.min.js
