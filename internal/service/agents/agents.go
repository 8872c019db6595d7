// Package agents describes the programs of coding agents, and reads the user's own instructions and skills for them.
// It serves both ways to run one: as a harness inside a sandbox, and as a client on the host.
package agents

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/mod/semver"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// maxQuoted is how much of a program's output an error repeats.
const maxQuoted = 2000

// A Program is a coding agent's.
type Program struct {
	Name    string // of its executable, and on our command line
	Title   string // for people
	Package string // on npm
	// MinVersion is the oldest version that is known to refuse a step when it cannot reach us.
	MinVersion string

	// Its settings are in the folder that FolderVariable names, or else in UsualFolder of the home.
	FolderVariable, UsualFolder string
	// SharedSkills are the folders in the home, besides its own, where it looks for skills.
	SharedSkills []string
}

// ClaudeCode describes Claude Code.
func ClaudeCode() Program {
	return Program{
		Name: "claude", Title: "Claude Code", Package: "@anthropic-ai/claude-code", MinVersion: "2.1.358",
		FolderVariable: "CLAUDE_CONFIG_DIR", UsualFolder: ".claude",
	}
}

// Codex describes Codex.
func Codex() Program {
	return Program{
		Name: "codex", Title: "Codex", Package: "@openai/codex", MinVersion: "0.177.3",
		FolderVariable: "CODEX_HOME", UsualFolder: ".codex", SharedSkills: []string{".agents/skills"},
	}
}

// OpenCode describes OpenCode.
func OpenCode() Program {
	return Program{
		Name: "opencode", Title: "OpenCode", Package: "opencode-ai",
		FolderVariable: "OPENCODE_CONFIG_DIR", UsualFolder: ".config/opencode", SharedSkills: []string{".agents/skills", ".claude/skills"},
	}
}

// CheckVersion takes what the program printed for --version, and fails unless that names MinVersion or a later one.
func (p Program) CheckVersion(stdout, stderr string) error {
	version := regexp.MustCompile(`\d+\.\d+\.\d+`).FindString(stdout)
	if version == "" {
		return errs.Unavailable.Errorf("`%s --version` gave no version; mend the installation of %s. It printed: %s",
			p.Name, p.Title, text.Tail(strings.TrimSpace(stdout+stderr), maxQuoted))
	}
	if semver.Compare("v"+version, "v"+p.MinVersion) < 0 {
		return errs.Unavailable.Errorf("%s %s is too old to be held to the policy; update it to %s or later with `npm install -g %s`",
			p.Title, version, p.MinVersion, p.Package)
	}
	return nil
}

// Folder returns where the program keeps the user's settings on the host.
func (p Program) Folder(home string) string {
	if chosen := os.Getenv(p.FolderVariable); chosen != "" {
		return chosen
	}
	if name, found := strings.CutPrefix(p.UsualFolder, ".config/"); found && os.Getenv("XDG_CONFIG_HOME") != "" {
		return filepath.Join(os.Getenv("XDG_CONFIG_HOME"), name)
	}
	return filepath.Join(home, p.UsualFolder)
}

// SkillFolders lists the folders on the host in which each entry is a skill, or a version of a plugin. A folder comes
// before the one that holds it.
func (p Program) SkillFolders(home string) []string {
	own, _ := filepath.Abs(p.Folder(home)) // It fails only for a relative name in a deleted folder, which has no skills.
	folders := []string{filepath.Join(own, "skills", ".system"), filepath.Join(own, "skills")}
	for _, shared := range p.SharedSkills {
		folders = append(folders, filepath.Join(home, shared))
	}
	plugins, _ := filepath.Glob(filepath.Join(own, "plugins", "cache", "*", "*")) // A bad pattern finds none.
	return append(folders, plugins...)
}
