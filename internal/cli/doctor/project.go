package doctor

import (
	"maps"
	"os"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/outside"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/sandbox/provider/onhost"
)

// maxPaths is how many of the paths outside the project are listed.
const maxPaths = 20

// checkProject lists what the project needs from outside its folder, and the configuration does not yet give it.
// On the host, a sandbox inherits the variables of toolchains.
func checkProject(loaded *config.Loaded, onHost bool) (findings []Finding) {
	w := &loaded.Config.Workspace
	needs := outside.Find(w.Source.Path)
	for _, step := range w.Setup {
		needs.AddCommands("workspace.setup", strings.Join(step.Commands(), "\n"))
	}
	needs.AddCommands("workspace.scripts", strings.Join(slices.Collect(maps.Values(w.Scripts)), "\n"))

	paths := slices.DeleteFunc(needs.Paths, func(p outside.Path) bool {
		return slices.ContainsFunc(w.Mounts, func(mount string) bool { return tree.Within(p.Target, mount) })
	})
	for i, p := range paths {
		if i == maxPaths {
			findings = append(findings, Finding{Status: Warning, Subject: "path", Detail: "more lead out of the project than are listed here"})
			break
		}
		findings = append(findings, Finding{
			Status: Warning, Subject: "path", Detail: p.File + " leads to " + p.Written + ", outside the project", Remedy: "set " + p.Remedy(),
		})
	}
	inherited := onhost.ParseVariables(os.Environ()).Harmless()
	for _, name := range slices.Sorted(maps.Keys(needs.Variables)) {
		_, set := w.Env[name]
		if outside.InShell(name) && !set && w.Secrets[name].IsZero() && (!onHost || inherited[name] == "") {
			findings = append(findings, Finding{
				Status: Warning, Subject: "variable", Detail: needs.Variables[name] + " uses " + name + ", which this shell has and a sandbox does not",
				Remedy: "set " + outside.VariableRemedy(name),
			})
		}
	}
	for _, file := range needs.Sudo {
		findings = append(findings, Finding{Status: Note, Subject: "sudo", Detail: file + " runs it, which fails in a sandbox", Remedy: outside.SudoRemedy})
	}
	return findings
}
