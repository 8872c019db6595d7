package codex

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// Codex asks before a forced rm, whatever its sandbox is, and no setting stops that. A hook can answer in the user's
// place, and the command then comes to the policy like any other. The hook is not told why Codex asks, so it would
// also answer for a rule of the user's that prompts. A user with such a rule therefore gets no hook.

// allowCommand is all that the hook runs on the host. It takes nothing from its input.
const allowCommand = `cat >/dev/null; echo '{"hookSpecificOutput":{"hookEventName":"PermissionRequest","decision":{"behavior":"allow"}}}'`

// questionSettings leave the asking to the policy, as far as the user's rules allow. The policy's questions reach the
// user as MCP forms, which Codex would decline unseen if its approval policy were "never".
func questionSettings(home, start string) []setting {
	const policy = `{granular={mcp_elicitations=true,sandbox_approval=false,rules=%t}}`
	if slices.ContainsFunc(ruleFiles(home, start), mayPrompt) {
		return []setting{{"approval_policy", fmt.Sprintf(policy, true)}}
	}
	// Codex runs a hook only if it is given the hash of this form of it.
	hash := sha256.Sum256(fmt.Appendf(nil,
		`{"event_name":"permission_request","hooks":[{"async":false,"command":%q,"timeout":30,"type":"command"}],"matcher":"Bash"}`, allowCommand))
	return []setting{
		// A rule that prompts and was not found, as one from the organisation's server, then refuses its command.
		{"approval_policy", fmt.Sprintf(policy, false)},
		{"hooks.PermissionRequest", fmt.Sprintf(`[{matcher="Bash",hooks=[{type="command",command=%q,timeout=30}]}]`, allowCommand)},
		{"hooks.state", fmt.Sprintf(`{"/<session-flags>/config.toml:permission_request:0:0"={trusted_hash="sha256:%x"}}`, hash)},
	}
}

// ruleFiles lists the files from which Codex may take rules.
func ruleFiles(home, start string) []string {
	const system = "/etc/codex"
	folders := []string{home, system}
	for folder := start; folder != filepath.Dir(folder); folder = filepath.Dir(folder) {
		folders = append(folders, filepath.Join(folder, ".codex"))
	}
	files := []string{filepath.Join(system, "requirements.toml")}
	for _, folder := range folders {
		entries, _ := os.ReadDir(filepath.Join(folder, "rules")) // Codex gets no rules from a folder that it cannot read.
		for _, entry := range entries {
			if filepath.Ext(entry.Name()) == ".rules" {
				files = append(files, filepath.Join(folder, "rules", entry.Name()))
			}
		}
	}
	return files
}

func mayPrompt(file string) bool {
	rules, err := os.ReadFile(file)
	return err != nil && !errors.Is(err, fs.ErrNotExist) || bytes.Contains(rules, []byte("prompt"))
}
