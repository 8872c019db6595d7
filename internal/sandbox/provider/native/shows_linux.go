package native

import (
	"slices"

	"sandbox-mcp/internal/sandbox/provider"
)

// Shows implements [provider.Provider].
func (p *Provider) Shows(path string) bool { return withinAny(path, p.shown()...) }

// shownFolders lists the system's folders, and the user's toolchains and caches.
func (d *driver) shownFolders() []string {
	v, err := d.newView("", provider.Spec{Root: workspaceLink})
	if err != nil {
		return []string{"/"}
	}
	found := v.inspect()
	return slices.Concat(systemFolders(), found.Toolchains, found.Caches)
}
