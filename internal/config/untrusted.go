package config

import (
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
)

// replacingKeys are those where an untrusted file's value takes the place of the user's.
const replacingKeys = "image resources.memory resources.cpus resources.pids resources.min_free_disk workspace.exclude workspace.caches workspace.instructions"

// checkUntrusted refuses the settings of an untrusted file that would get round the user's own. Its env and setup
// are harmless only if the sandbox is isolated and the user's policy would allow what they can run.
func (l *Loaded) checkUntrusted() error {
	for _, name := range sortedKeys(l.Config.Workspace.Env) {
		if key := "workspace.env." + name; l.origins[key].untrusted {
			if why := l.whyVariableNeedsTrust(name); why != "" {
				return l.needsTrust(key, why)
			}
		}
	}
	if l.Config.Workspace.Strategy == StrategyNone {
		for _, key := range strings.Fields(replacingKeys) {
			if l.origins[key].untrusted {
				return l.needsTrust(key, "under the strategy none a command in the sandbox may have written it")
			}
		}
	}
	if !l.origins["workspace.setup"].untrusted {
		return nil
	}
	users, err := policy.New(policy.Spec{Rules: l.Spec.Rules, Grants: l.Spec.Grants})
	if err != nil {
		return err
	}
	for i, step := range l.Config.Workspace.Setup {
		key := itemKey("workspace.setup", i)
		if !l.Config.isolated() {
			return l.needsTrust(key, "it would run without isolation")
		}
		for _, command := range step.Commands() {
			verdict, err := users.Command(command, nil)
			if err != nil {
				return err
			}
			if verdict.Decision != policy.Allow {
				return l.needsTrust(key, "your policy's answer to it is "+string(verdict.Decision))
			}
		}
	}
	return nil
}

func (l *Loaded) needsTrust(key, why string) error {
	return errs.Denied.Errorf("%s: only a trusted file may set %s, because %s; read the file, then run `sandbox-mcp trust`", l.origins.near(key), key, why)
}

func (l *Loaded) whyVariableNeedsTrust(name string) string {
	_, secret := l.Config.Workspace.Secrets[name]
	rules := l.Spec.Rules
	restricts := rules.Default != policy.Allow || len(rules.Commands.Ask)+len(rules.Commands.Deny) > 0 ||
		policy.Stricter(rules.Capabilities.FileWrite, policy.Allow) != policy.Allow
	switch {
	case secret || strings.HasPrefix(name, "SANDBOX_MCP_"):
		return "it would replace a variable that you or sandbox-mcp set"
	case rules.HarmlessEnv(name):
	case !l.Config.isolated():
		return "it would apply without isolation"
	case restricts && matchesAny(strings.ToUpper(name), codeSelectingVariables):
		return "it can make an allowed command run something that your policy does not allow"
	}
	return ""
}

// codeSelectingVariables choose which code a shell, the loader or a common tool runs.
const codeSelectingVariables = "*PATH ENV BASH* SHELL* PS[0-4] PROMPT_COMMAND IFS GLOBIGNORE POSIXLY_CORRECT *HOME ZDOTDIR XDG_* LD_* DYLD_* " +
	"GIT_* SSH_* *ASKPASS *PAGER *EDITOR VISUAL BROWSER LESS* *OPTS *OPT *OPTIONS *FLAGS *CONFIG* *RC *WRAPPER *COMMAND " +
	"PYTHON* PERL* RUBY* GEM_* BUNDLE_* YARN_* PIP_* UV_* CARGO_* RUSTC* RUSTUP_* MAKE* CC CXX AR LD GOENV GOROOT GOTOOLCHAIN GOCACHEPROG *PROXY"

func matchesAny(name, patterns string) bool {
	return slices.ContainsFunc(strings.Fields(patterns), func(pattern string) bool {
		matched, _ := path.Match(pattern, name) // a malformed pattern matches nothing
		return matched
	})
}
