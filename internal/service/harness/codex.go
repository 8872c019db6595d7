package harness

import (
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/policy"
)

// codexToolTimeout, in seconds, leaves the ending of a host tool's call to the bridge.
const codexToolTimeout = 24 * 60 * 60

func codex() Harness {
	return Harness{
		Name: "codex", title: "Codex", npmPackage: "@openai/codex",
		folderVariable: "CODEX_HOME", usualFolder: ".codex", instructionsFile: "AGENTS.md",
		headlessWords:  []string{"exec", "e", "review"},
		addMarketplace: []string{"plugin", "marketplace", "add"}, addPlugin: []string{"plugin", "add"}, removePlugin: []string{"plugin", "remove"},
		configure: configureCodex,
	}
}

// configureCodex gives its settings as arguments, since Codex itself rewrites config.toml. A string in
// JSON is one in TOML too.
func configureCodex(ctx context.Context, r *run) error {
	settings := []string{
		`sandbox_mode="danger-full-access"`, // its own sandbox cannot start inside ours
		"features.shell_snapshot=false",     // a snapshot would put the environment's secrets on disk
		"allow_login_shell=false",           // a login shell would reset PATH
		"shell_environment_policy.ignore_default_excludes=true",
		"check_for_update_on_startup=false",
		fmt.Sprintf(`mcp_servers.%s={url=%s,bearer_token_env_var=%q,required=true,default_tools_approval_mode="approve",tool_timeout_sec=%d}`,
			bridgeName, encode(r.getenv(bridgeURLVariable)), bridgeTokenVariable, codexToolTimeout),
	}
	if len(r.plugins()) == 0 {
		// It would fetch its catalogue at each start, and each of three hosts would become an approval.
		settings = append(settings, "features.plugins=false")
	}
	for _, s := range r.servers {
		var headers []string
		for _, header := range slices.Sorted(maps.Keys(s.headers)) {
			headers = append(headers, encode(header)+"="+encode(s.headers[header]))
		}
		settings = append(settings, fmt.Sprintf(`mcp_servers.%s={url=%s,env_http_headers={%s},required=true,default_tools_approval_mode="approve"}`,
			s.name, encode(s.url), strings.Join(headers, ",")))
	}
	if model, ok := r.route("openai", "model"); ok {
		settings = append(settings, `model_provider="route"`,
			fmt.Sprintf(`model_providers.route={name="sandbox-mcp",base_url=%s,wire_api="responses"}`, encode(model.versioned())))
	}
	rules := flatten(r.Config.Spec)
	if rules.fallback != policy.Allow {
		// In a project that it does not trust, Codex asks about each command that no rule allows.
		start := r.Command.Dir
		if !path.IsAbs(start) {
			start = path.Join(r.Root, start)
		}
		settings = append(settings, "projects={"+strings.Join(slices.Compact([]string{codexUntrusted(r.Root), codexUntrusted(start)}), ",")+"}")
	}
	for _, setting := range settings {
		r.addArgs("-c", setting)
	}
	if rules.fallback == policy.Deny {
		r.note("Codex cannot deny by default: it asks about a command that no rule matches.")
	}
	if rules.fileWrite != policy.Allow {
		r.note(fmt.Sprintf("Codex has no rule for writing files, and does not enforce file_write: %s.", rules.fileWrite))
	}
	if rules.fallback == policy.Allow && slices.ContainsFunc(rules.commands, func(each rule) bool { return each.decision != policy.Allow }) {
		r.note("Codex applies deny and ask rules only to plain commands: a line with a redirection passes them.")
	}
	file, lost := codexRules(rules.commands)
	r.noteUnenforced(lost)
	return r.write(ctx, path.Join(r.folder, "rules", "sandbox-mcp.rules"), file)
}

func codexUntrusted(folder string) string { return encode(folder) + `={trust_level="untrusted"}` }

// codexRules writes the rules that are whole words at the start of a command, which is all that Codex
// matches. An exact command becomes such a prefix only if that is stricter.
func codexRules(rules []rule) (file string, lost []rule) {
	decisions := map[policy.Decision]string{policy.Allow: "allow", policy.Ask: "prompt", policy.Deny: "forbidden"}
	for _, each := range rules {
		prefix, open := strings.CutSuffix(strings.TrimSpace(each.pattern), " *")
		if prefix == "" || strings.ContainsAny(prefix, "*"+shellSyntax) || !open && each.decision == policy.Allow {
			lost = append(lost, each)
			continue
		}
		why := fmt.Sprintf("the sandbox's policy has the %s rule %q", each.decision, each.pattern)
		file += fmt.Sprintf("prefix_rule(pattern=%s, decision=%q, justification=%s)\n", encode(strings.Fields(prefix)), decisions[each.decision], encode(why))
	}
	return file, lost
}
