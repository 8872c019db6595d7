package harness

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service/agents"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

func codex() Harness {
	return Harness{
		Program: agents.Codex(), instructionsFile: "AGENTS.md",
		headlessWords: []string{"exec", "e", "review"},
		ownFolders:    []string{"prompts"}, loginFile: "auth.json",
		addMarketplace: []string{"plugin", "marketplace", "add"}, addPlugin: []string{"plugin", "add"}, removePlugin: []string{"plugin", "remove"},
		configure: configureCodex,
	}
}

// configureCodex gives its settings as arguments, since Codex itself rewrites config.toml. A string in
// JSON is one in TOML too.
func configureCodex(ctx context.Context, r *run) error {
	conflicting := regexp.MustCompile(`^(-c=?|--config=)?\s*(hooks|features\.(codex_)?hooks)\s*[.=]|^(-c=?|--config=)?\s*features\s*=|^--disable[= ](codex_)?hooks$`)
	args := options(r.Args)
	for i, arg := range args {
		if i > 0 && args[i-1] == "--disable" {
			arg = "--disable " + arg
		}
		if conflicting.MatchString(arg) {
			return errs.InvalidArgument.Errorf("%.80q would keep the policy from Codex; leave it out, and put hooks of your own in the repository's .codex/hooks.json", arg)
		}
	}
	if err := r.requireVersion(ctx); err != nil {
		return err
	}
	settings := []string{
		`sandbox_mode="danger-full-access"`, // its own sandbox cannot start inside ours
		"features.shell_snapshot=false",     // a snapshot would put the environment's secrets on disk
		"allow_login_shell=false",           // a login shell would reset PATH
		"shell_environment_policy.ignore_default_excludes=true",
		"check_for_update_on_startup=false",
		"analytics.enabled=false", // its host would become an approval
		"features.hooks=true",
		fmt.Sprintf(`hooks.PreToolUse=[{matcher="^(Bash|apply_patch)$",hooks=[{type="mcp_tool",server=%q,tool=%q,timeout=%d,onFailure="block",statusMessage=%q,`+
			`input={hook_event_name="PreToolUse",tool_name="${tool_name}",input="${tool_input}"}}]}]`,
			bridgeName, permissionTool, int(hookTimeout.Seconds()), hookStatus),
		fmt.Sprintf(`mcp_servers.%s={url=%s,bearer_token_env_var=%q,required=true,default_tools_approval_mode="approve",tool_timeout_sec=%d}`,
			bridgeName, encode(r.permissionURL("codex")), bridgeTokenVariable, int(toolTimeout.Seconds())),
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
	model, err := r.route(openAI(), anyModelRoute)
	if err != nil {
		return err
	}
	if model.url != "" {
		settings = append(settings, `model_provider="route"`,
			fmt.Sprintf(`model_providers.route={name="sandbox-mcp",base_url=%s,wire_api="responses"}`, encode(model.versioned)))
	} else if err := r.noteMissingKey(ctx, openAI()); err != nil {
		return err
	}
	for _, setting := range settings {
		r.addArgs("-c", setting)
	}
	hook, err := findCodexHook(ctx, r)
	if err != nil {
		return err
	}
	r.addArgs("-c", fmt.Sprintf("hooks.state={%s={enabled=true,trusted_hash=%s}}", encode(hook.Key), encode(hook.Hash)))
	// The home of an older sandbox holds a copy of the policy as it then was, which Codex would go on applying.
	_, err = wire.Remove.Call(ctx, r.Session, wire.RemoveRequest{Path: wire.Path{Name: path.Join(r.folder, "rules", "sandbox-mcp.rules")}})
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// A codexHook is a hook as Codex lists it.
type codexHook struct {
	Key    string `json:"key"`
	Source string `json:"source"`
	Tool   string `json:"tool"`
	Hash   string `json:"currentHash"`
}

// findCodexHook asks Codex for our hook. Codex skips a hook in silence unless it is given the hash that it
// computes for it, and its switch for trusting hooks would trust the repository's too.
func findCodexHook(ctx context.Context, r *run) (codexHook, error) {
	probe := r.launch.Command
	probe.Argv, probe.TTY, probe.Timeout = append(slices.Clone(probe.Argv), "app-server"), false, probeTimeout
	running, err := wire.Start(ctx, r.Session, probe)
	if err != nil {
		return codexHook{}, err
	}
	// A failure to write means that it has ended, which its output explains.
	_, _ = io.WriteString(running, `{"id":1,"method":"initialize","params":{"clientInfo":{"name":"sandbox-mcp","version":"1"}}}`+"\n"+
		`{"id":2,"method":"hooks/list","params":{}}`+"\n")
	answers, stdout := io.Pipe()
	var stderr strings.Builder
	var waiting sync.WaitGroup
	waiting.Go(func() {
		_, err := running.Wait(stdout, &stderr)
		stdout.CloseWithError(err)
	})
	var answer struct {
		ID     int `json:"id"`
		Result struct {
			Data []struct {
				Hooks []codexHook `json:"hooks"`
			} `json:"data"`
		} `json:"result"`
	}
	for decoder := json.NewDecoder(io.LimitReader(answers, maxRead)); err == nil && answer.ID != 2; {
		err = decoder.Decode(&answer)
	}
	_ = running.CloseWrite() // It ends with its input.
	_, _ = io.Copy(io.Discard, answers)
	waiting.Wait()
	for _, folder := range answer.Result.Data {
		for _, hook := range folder.Hooks {
			if hook.Source == "sessionFlags" && hook.Tool == permissionTool {
				return hook, nil
			}
		}
	}
	return codexHook{}, cmp.Or(ctx.Err(), errs.Unavailable.Errorf(
		"Codex does not load the hook that holds it to the policy, so it was not started; check that its settings in the sandbox are valid and allow hooks. %s",
		text.Tail(strings.TrimSpace(stderr.String()), failureTail)))
}
