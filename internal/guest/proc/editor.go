package proc

import (
	"slices"
	"strings"

	"sandbox-mcp/internal/guest/wire"
)

// editorSettings override git's configuration files, and are overridden by `git -c`. GIT_EDITOR and GIT_SEQUENCE_EDITOR
// would override that too, so they are not used. Each setting runs the editor that git would choose next, so a command
// can still name its own editor in any of the usual ways.
const editorSettings = `'core.editor=eval "${VISUAL:-${EDITOR:-true}} \"\$@\"" #' 'sequence.editor=eval "$(git var GIT_EDITOR) \"\$@\"" #'`

// gitSettingsVariable is where every version of git keeps what -c was given. The last value of a key wins.
const gitSettingsVariable = "GIT_CONFIG_PARAMETERS"

// envWithoutEditor returns the environment of a command without a terminal, where `git rebase --continue` and the like
// would fail or hang in an editor. Only the command's own variables can choose an editor. Pagers need no such care,
// because git starts none without a terminal.
func envWithoutEditor(inherited, own []string) []string {
	env := mergeEnv(slices.DeleteFunc(slices.Clone(inherited), wire.NamesEditor), []string{"EDITOR=true"}, own)
	settings := strings.TrimSpace(editorSettings + " " + lookupEnv(env, gitSettingsVariable))
	return mergeEnv(env, []string{gitSettingsVariable + "=" + settings})
}
