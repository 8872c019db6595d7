package wire

import (
	"path"
	"slices"
	"strings"
)

// IsToolFolder reports whether programs in a sandbox expect to make files right in a folder, which must
// therefore stay writable even if the workspace lies below it.
func IsToolFolder(dir, home string) bool {
	if dir == "/tmp" || dir == "/var/tmp" || dir == home {
		return true
	}
	name, inHome := strings.CutPrefix(dir, home+"/")
	return inHome && (slices.Contains([]string{"go", ".local/share", ".local/state"}, name) || name[0] == '.' && path.Dir(name) == ".")
}
