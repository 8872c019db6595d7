package files

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestOpeningFollowsNoLinkOnAnyKernel(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(dir+"/file", nil, 0o644))
	require.NoError(t, os.Symlink(".", dir+"/folder"))
	require.NoError(t, os.Symlink("file", dir+"/link"))
	for _, open := range []func(string, int) (int, error){openWithoutLinks, openStepwise} {
		for path, opens := range map[string]bool{"/": true, dir + "/file": true, dir + "/link": false, dir + "/folder/file": false} {
			fd, err := open(path, unix.O_RDONLY|unix.O_NOFOLLOW)
			require.Equal(t, opens, err == nil, "%s: %v", path, err)
			if opens {
				require.NoError(t, unix.Close(fd))
			}
		}
	}
}
