package egress

import (
	"cmp"
	"fmt"
	"strings"
)

// Env returns the variables that send a sandbox's programs to the proxy on a port of its own loopback.
// Lay them over the configured ones: they extend a configured NO_PROXY and JAVA_TOOL_OPTIONS.
func Env(port int, configured map[string]string) map[string]string {
	env := map[string]string{}
	for _, name := range []string{"http_proxy", "https_proxy", "all_proxy"} {
		env[name] = fmt.Sprintf("http://127.0.0.1:%d", port)
		env[strings.ToUpper(name)] = env[name]
	}
	direct := "localhost,.localhost,127.0.0.1,::1,0.0.0.0,127.0.0.0/8"
	if more := cmp.Or(configured["NO_PROXY"], configured["no_proxy"]); more != "" {
		direct += "," + more
	}
	env["no_proxy"], env["NO_PROXY"] = direct, direct

	// Java reads properties instead of variables, and Maven heeds even those only when told to.
	env["JAVA_TOOL_OPTIONS"] = strings.TrimSpace(fmt.Sprintf(
		"-Dhttp.proxyHost=127.0.0.1 -Dhttp.proxyPort=%d -Dhttps.proxyHost=127.0.0.1 -Dhttps.proxyPort=%[1]d "+
			"-Daether.connector.http.useSystemProperties=true %s", port, configured["JAVA_TOOL_OPTIONS"]))
	return env
}
