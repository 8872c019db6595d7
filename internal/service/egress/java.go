package egress

import "strings"

// AddJavaOptions puts options in front of those in env's JAVA_TOOL_OPTIONS. The last value of a property
// wins, so the user's own, which [Env] puts last, still hold.
func AddJavaOptions(env map[string]string, options ...string) {
	const name = "JAVA_TOOL_OPTIONS"
	env[name] = strings.TrimSpace(strings.Join(options, " ") + " " + env[name])
}
