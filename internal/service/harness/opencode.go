package harness

import (
	"context"
	_ "embed"
	"net/url"
	"path"
	"slices"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/agents"
	"sandbox-mcp/internal/support/errs"
)

const (
	openCodePluginFile = "sandbox-mcp.js"
	// openCodeMaxOutput, as lines and as bytes, is more than any result of the bridge, which does the cutting.
	openCodeMaxOutput = 128 << 10
)

// openCodePlugin asks the bridge before each call that the policy has a say in.
//
//go:embed opencode.js
var openCodePlugin string

func openCode() Harness {
	return Harness{
		Program: agents.OpenCode(), instructionsFile: "AGENTS.md",
		headlessWords: []string{"run"},
		ownFolders:    []string{"agents", "commands"},
		loginFile:     "~/.local/share/opencode/auth.json",
		files:         openCodeFiles, configure: configureOpenCode,
	}
}

func openCodeFiles(r *run) []file {
	return []file{
		{Path: path.Join(r.folder, openCodePluginFile), Content: openCodePlugin},
		// Without these two, it loads no plugin until it has fetched a library from npm, which ours does not use.
		{Path: path.Join(r.folder, "node_modules", ".keep"), Existing: keep},
		{Path: path.Join(r.folder, "package-lock.json"), Content: `{"packages":{"":{"dependencies":{"@opencode-ai/plugin":"*"}}}}` + "\n", Existing: keep},
	}
}

type openCodeSettings struct {
	AutoUpdate bool                        `json:"autoupdate"`
	Servers    map[string]remoteServer     `json:"mcp"`
	Plugins    []string                    `json:"plugin"`
	Providers  map[string]openCodeProvider `json:"provider,omitempty"`
	// The last member that matches decides.
	Permission struct {
		ExternalDirectory policy.Decision `json:"external_directory"`
		UntilPluginLoads  policy.Decision `json:"**"`
	} `json:"permission"`
	ToolOutput struct {
		MaxLines int `json:"max_lines"`
		MaxBytes int `json:"max_bytes"`
	} `json:"tool_output"`
}

type openCodeProvider struct {
	Options struct {
		BaseURL string `json:"baseURL"`
		APIKey  string `json:"apiKey"`
	} `json:"options"`
}

// configureOpenCode gives its settings in a variable, which unlike a file in the home folder counts for
// more than the repository's opencode.json.
func configureOpenCode(ctx context.Context, r *run) error {
	if slices.Contains(options(r.Args), "--pure") {
		return errs.InvalidArgument.Errorf("--pure would keep the policy from OpenCode; leave it out")
	}
	plugin := url.URL{Scheme: "file", Path: path.Join(r.folder, openCodePluginFile)}
	settings := openCodeSettings{
		Servers: r.remoteServers("remote", "{env:%s}", r.getenv(bridgeURLVariable)),
		// Ours is the last, so that it judges a call as the others have left it.
		Plugins: append(r.plugins(), plugin.String()), Providers: map[string]openCodeProvider{},
	}
	bridge := settings.Servers[bridgeName]
	bridge.Timeout = toolTimeout.Milliseconds()
	settings.Servers[bridgeName] = bridge
	settings.Permission.ExternalDirectory, settings.Permission.UntilPluginLoads = policy.Allow, policy.Deny
	settings.ToolOutput.MaxLines, settings.ToolOutput.MaxBytes = openCodeMaxOutput, openCodeMaxOutput
	apis := []api{anthropic(), openAI()}
	for _, a := range apis {
		model, err := r.route(a)
		if err != nil {
			return err
		}
		if model.url != "" {
			var provider openCodeProvider
			provider.Options.BaseURL, provider.Options.APIKey = model.versioned, placeholderKey
			settings.Providers[a.name] = provider
		}
	}
	r.setenv("OPENCODE_CONFIG_CONTENT", encode(settings))
	r.setenv(permissionURLVariable, r.permissionURL(r.Name))
	r.setDefault("OPENCODE_DISABLE_MODELS_FETCH", "1") // its host would become an approval
	if len(settings.Providers) == 0 {
		return r.noteMissingKey(ctx, apis...)
	}
	return nil
}
