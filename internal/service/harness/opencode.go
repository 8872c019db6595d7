package harness

import (
	"context"
	"encoding/json"
	"strings"

	"sandbox-mcp/internal/policy"
)

func openCode() Harness {
	return Harness{
		Name: "opencode", title: "OpenCode", npmPackage: "opencode-ai",
		folderVariable: "OPENCODE_CONFIG_DIR", usualFolder: ".config/opencode", instructionsFile: "AGENTS.md",
		headlessWords: []string{"run"},
		configure:     configureOpenCode,
	}
}

type openCodeSettings struct {
	AutoUpdate bool                        `json:"autoupdate"`
	Servers    map[string]remoteServer     `json:"mcp"`
	Plugins    []string                    `json:"plugin,omitempty"`
	Providers  map[string]openCodeProvider `json:"provider,omitempty"`
	Permission struct {
		Bash              json.RawMessage `json:"bash"`
		Edit              policy.Decision `json:"edit"`
		ExternalDirectory policy.Decision `json:"external_directory"`
	} `json:"permission"`
}

type openCodeProvider struct {
	Options struct {
		BaseURL string `json:"baseURL"`
		APIKey  string `json:"apiKey"`
	} `json:"options"`
}

// configureOpenCode gives its settings in a variable, which unlike a file in the home folder counts for
// more than the repository's opencode.json.
func configureOpenCode(_ context.Context, r *run) error {
	settings := openCodeSettings{
		Servers: r.remoteServers("remote", "{env:%s}", r.getenv(bridgeURLVariable)), Plugins: r.plugins(), Providers: map[string]openCodeProvider{},
	}
	for _, name := range []string{"anthropic", "openai"} {
		if model, ok := r.route(name); ok {
			var provider openCodeProvider
			provider.Options.BaseURL, provider.Options.APIKey = model.versioned(), placeholderKey
			settings.Providers[name] = provider
		}
	}
	rules := flatten(r.Config.Spec)
	bash, lost := openCodeRules(rules)
	r.noteUnenforced(lost)
	settings.Permission.Bash, settings.Permission.Edit, settings.Permission.ExternalDirectory = []byte(bash), rules.fileWrite, policy.Allow
	r.setenv("OPENCODE_CONFIG_CONTENT", encode(settings))
	return nil
}

// openCodeRules writes an object whose order counts: the last pattern that matches decides. To OpenCode
// a ? is a wildcard too, and it reads {env:…} and {file:…} anywhere in its settings.
func openCodeRules(rules flatRules) (object string, lost []rule) {
	members := []string{`"*":` + encode(rules.fallback)}
	for _, each := range rules.commands {
		switch {
		case each.pattern == "*":
			members = []string{`"*":` + encode(each.decision)} // it overrules all that came before
		case strings.ContainsAny(each.pattern, "{"+shellSyntax), each.decision == policy.Allow && strings.Contains(each.pattern, "?"):
			lost = append(lost, each)
		default:
			members = append(members, encode(each.pattern)+":"+encode(each.decision))
		}
	}
	return "{" + strings.Join(members, ",") + "}", lost
}
