package wire

import (
	"path"
	"slices"
	"strings"
)

// Methods that carry the home folder from one environment to the next, as a tar archive.
const (
	// HomePack streams what has been written in the home folder since [HomeUnpack], apart from caches,
	// mounts and the workspace. What the image, the provider and the set-up put there is left out, since the
	// next environment gets its own.
	HomePack StreamMethod[None] = "home.pack"

	// HomeUnpack takes an archive, which may be no bytes at all. A [HomeUnpacked] answers its end.
	HomeUnpack StreamMethod[HomeUnpackRequest] = "home.unpack"
)

// A HomeUnpackRequest says what to put back. Once it is carried out, the home folder is not in doubt.
type HomeUnpackRequest struct {
	Skip []string // paths to leave as they are, relative to the home folder
	Mend bool     // replace only the files that have lost their content
}

// HomeUnpacked names some of the paths that could not be put back, and some of those that were mended.
type HomeUnpacked struct{ Failed, Mended []string }

// IsToolFolder reports whether programs in a sandbox expect to make files right in a folder, which must
// therefore stay writable even if the workspace lies below it.
func IsToolFolder(dir, home string) bool {
	if dir == "/tmp" || dir == "/var/tmp" || dir == home {
		return true
	}
	name, inHome := strings.CutPrefix(dir, home+"/")
	return inHome && (slices.Contains([]string{"go", ".local/share", ".local/state"}, name) || name[0] == '.' && path.Dir(name) == ".")
}
