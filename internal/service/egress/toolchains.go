package egress

import (
	"cmp"
	"strings"
)

// AddToolchainVariables adds to the result of [Env] what Node needs to heed it, and tells Java the home folder, which it
// would take from an /etc/passwd that may not know the user. It stops npm's search for a newer npm, for which a plain
// `npm test` would ask to use the network.
func AddToolchainVariables(env, configured map[string]string, home string) {
	env["NODE_USE_ENV_PROXY"] = cmp.Or(configured["NODE_USE_ENV_PROXY"], "1")
	env["npm_config_update_notifier"] = cmp.Or(configured["npm_config_update_notifier"], "false")
	if home = cmp.Or(configured["HOME"], home); home != "" {
		// Java splits its options at spaces, and knows quotes but no escapes.
		AddJavaOptions(env, `-Duser.home="`+strings.ReplaceAll(home, `"`, `"'"'"`)+`"`)
	}
}
