package proc

import (
	"slices"
	"strings"

	"sandbox-mcp/internal/guest/wire"
)

// editorSettings outrank git's files and yield to `git -c`. GIT_EDITOR and GIT_SEQUENCE_EDITOR would outrank
// that too. Each goes on to the editor that git would choose next, so a command can still name its own in any way.
const editorSettings = `'core.editor=eval "${VISUAL:-${EDITOR:-true}} \"\$@\"" #' 'sequence.editor=eval "$(git var GIT_EDITOR) \"\$@\"" #'`

// gitSettingsVariable is where every version of git keeps what -c was given. The last value of a key wins.
const gitSettingsVariable = "GIT_CONFIG_PARAMETERS"

// unattended returns the environment of a command without a terminal, where `git rebase --continue` and its
// like would fail or hang in an editor. Only the command's own variables choose one. Git starts no pager there.
func unattended(inherited, own []string) []string {
	env := mergeEnv(slices.DeleteFunc(slices.Clone(inherited), wire.NamesEditor), []string{"EDITOR=true"}, own)
	settings := strings.TrimSpace(editorSettings + " " + lookupEnv(env, gitSettingsVariable))
	return mergeEnv(env, []string{gitSettingsVariable + "=" + settings})
}
