package wire

import "strings"

// NamesEditor reports whether a NAME=value chooses an editor. A command without a terminal inherits no such variable.
func NamesEditor(variable string) bool {
	name, _, _ := strings.Cut(variable, "=")
	return name == "EDITOR" || name == "VISUAL" || name == "GIT_EDITOR" || name == "GIT_SEQUENCE_EDITOR"
}
