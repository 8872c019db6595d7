package doctor

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/service"
)

// checkTimeout keeps an engine that does not answer from holding up the report.
const checkTimeout = 15 * time.Second

func (p Provider) unisolated() bool { return service.Providers.Get(p.Name).Properties.Unisolated }

func checkProviders(ctx context.Context, in Input) (chosen Provider, findings []Finding) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	failures := make([]error, len(in.Providers))
	var checks sync.WaitGroup
	for i, p := range in.Providers {
		checks.Go(func() { failures[i] = p.Check(ctx) })
	}
	checks.Wait()

	for i, p := range in.Providers {
		if p.Candidate && failures[i] == nil && chosen.Check == nil {
			chosen = p
		}
	}
	for i, p := range in.Providers {
		f := Finding{Status: OK, Subject: p.Name, Detail: "works"}
		switch err := failures[i]; {
		case err != nil:
			f.Status, f.Detail = Note, err.Error()
			if p.Candidate && chosen.Check == nil {
				f.Status = Failed
			}
			if p.Name == config.ProviderNative && sysctl(in.System, "kernel/apparmor_restrict_unprivileged_userns") == 1 {
				f.Remedy = appArmorRemedy(in.Binary)
			}
		case p.Name == chosen.Name && p.unisolated():
			f.Status, f.Detail = Warning, "would be used, with no isolation: commands have your rights, files and network"
			f.Remedy = "set `provider: auto`"
		case p.unisolated():
			f.Detail = "works, with no isolation; used only if named"
		case p.Name == chosen.Name:
			f.Detail = "works, and would be used"
		}
		findings = append(findings, f)
	}
	return chosen, findings
}

// appArmorRemedy returns the commands that let this one program make namespaces. Commands in a sandbox
// inherit the profile, but their seccomp filter refuses them new user namespaces.
func appArmorRemedy(binary string) string {
	pattern := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "*", `\*`, "?", `\?`, "[", `\[`, "]", `\]`, "{", `\{`, "}", `\}`).Replace(binary)
	return `sudo tee /etc/apparmor.d/sandbox-mcp >/dev/null <<'END'
abi <abi/4.0>,
include <tunables/global>
profile sandbox-mcp "` + pattern + `" flags=(unconfined) {
  userns,
}
END
sudo apparmor_parser -r /etc/apparmor.d/sandbox-mcp`
}

func checkSandbox(ctx context.Context, in Input, p Provider) []Finding {
	var asked provider.Resources
	if in.Config != nil {
		r := in.Config.Config.Resources
		asked = provider.Resources{Memory: int64(r.Memory), CPUs: r.CPUs, PIDs: r.PIDs}
	}
	switch {
	case p.unisolated():
		return []Finding{{Status: Note, Subject: "limits", Detail: "none: this provider enforces no limit"}}
	case p.Inspect == nil:
		return []Finding{
			{Status: OK, Subject: "limits asked for", Detail: describeLimits(asked) + "; `sandbox-mcp info` shows those in force"},
			{Status: OK, Subject: "toolchains", Detail: "those of the image"},
		}
	}
	found, err := p.Inspect(ctx)
	if err != nil {
		return []Finding{{Status: Failed, Subject: "trial sandbox", Detail: err.Error()}}
	}
	findings := []Finding{
		{Status: OK, Subject: "limits in force", Detail: describeLimits(found.Limits)},
		{Status: OK, Subject: "toolchains", Detail: strings.Join(append([]string{"the system's folders"}, found.Toolchains...), "\n")},
		{Status: OK, Subject: "warm caches", Detail: linesOrNone(found.Caches)},
		{Status: OK, Subject: "generated settings", Detail: linesOrNone(found.Settings)},
	}
	for _, note := range found.Notes {
		findings = append(findings, Finding{Status: Warning, Subject: p.Name, Detail: note})
	}
	return findings
}

func describeLimits(r provider.Resources) string { return cmp.Or(service.Limits(r).String(), "none") }

func linesOrNone(items []string) string { return cmp.Or(strings.Join(items, "\n"), "none") }

// checkSecrets only warns, since the server may have a variable that this shell lacks.
func checkSecrets(secrets map[string]config.Secret) (findings []Finding) {
	for _, name := range slices.Sorted(maps.Keys(secrets)) {
		if _, err := secrets[name].Resolve(); err != nil {
			findings = append(findings, Finding{Status: Warning, Subject: "secret " + name, Detail: err.Error()})
		}
	}
	return findings
}
