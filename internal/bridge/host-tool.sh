#!/bin/sh
# Lists and calls the host's tools from a sandbox's shell. Run it without arguments for help.
#
# The host reads the command line, which is sent as one line of hex for each argument. It answers with
# empty lines while it works, then with the exit code and the stream to print on, then with the text.
# This needs od, tr and cat, and one of curl, wget and bash.

: "${SANDBOX_MCP_BRIDGE_URL:?is not set}" "${SANDBOX_MCP_BRIDGE_TOKEN:?is not set}"
url=${SANDBOX_MCP_BRIDGE_URL%/mcp*}/host-tool
auth="Authorization: Bearer $SANDBOX_MCP_BRIDGE_TOKEN"
case $url in http://127.0.0.1:*) unset http_proxy HTTP_PROXY all_proxy ALL_PROXY ;; esac

hex() { od -An -v -tx1 | tr -d ' \n'; echo .; }
body=$(for word in "$@"; do if [ "$word" = - ]; then hex; else printf %s "$word" | hex; fi; done)

post() {
	if command -v curl >/dev/null; then
		printf %s "$body" | curl -q -fsSN -H "$auth" --data-binary @- "$url"
	elif command -v wget >/dev/null; then
		wget -q -O - --header "$auth" --post-data "$body" "$url"
	else
		address=${url#http://}
		host=${address%%/*}
		printf 'POST /%s HTTP/1.0\r\nHost: %s\r\n%s\r\nContent-Length: %s\r\n\r\n%s' "${address#*/}" "$host" "$auth" "${#body}" "$body" |
			bash -c 'exec 3<>"/dev/tcp/${0%:*}/${0##*:}" && cat >&3 && while read -r line <&3 && [ ${#line} -gt 1 ]; do :; done && cat <&3' "$host"
	fi
}

post | {
	while read -r code stream && [ -z "$code" ]; do :; done
	case $stream in
	out) cat ;;
	err) cat >&2 ;;
	*) echo "host-tool: the bridge did not answer, or refused the token" >&2; code=125 ;;
	esac
	exit "$code"
}
