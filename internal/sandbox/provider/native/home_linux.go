package native

import (
	"path/filepath"
	"strings"
)

// linkIntoHome serves a sandbox whose home is not at the user's path. What is shown below that path, the
// workspace included, gets a link in the home, where tools and people look for it.
func (v *view) linkIntoHome() {
	usual := realPath(v.host["HOME"])
	if v.home != spareHome || filepath.Dir(v.root) != usual {
		return
	}
	var linked []string
	for _, m := range v.mounts {
		if within(m.Target, usual) && m.Target != usual && !withinAny(m.Target, linked...) {
			linked = append(linked, m.Target)
			v.add(mount{Kind: link, Source: m.Target, Target: spareHome + strings.TrimPrefix(m.Target, usual), Optional: true})
		}
	}
}
