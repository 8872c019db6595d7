package gitrepo

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAChangedEntryKeepsItsFlags(t *testing.T) {
	t.Parallel()
	for _, sparse := range []string{"--no-sparse-index", "--sparse-index"} {
		dir := t.TempDir()
		setUp := exec.CommandContext(t.Context(), "sh", "-ec", `git init -q; mkdir far; touch plain ./-assumed both far/a,b; git add .
			git -c user.name=A -c user.email=a@example.com commit -qm First; git sparse-checkout set --cone `+sparse+` near
			git update-index --assume-unchanged ./-assumed both; git update-index --skip-worktree both; rm both`)
		setUp.Dir, setUp.Env = dir, []string{"PATH=/usr/bin:/bin"}
		output, err := setUp.CombinedOutput()
		require.NoError(t, err, "%s", output)
		g := inProject(dir)
		want, err := listStaged(t.Context(), g)
		require.NoError(t, err)
		require.Equal(t, "HhsS", string([]byte{want["plain"].tag, want["-assumed"].tag, want["both"].tag, want["far/a,b"].tag}))

		var changes []IndexChange
		for path, file := range want {
			executable := "100755" + file.entry[len("100644"):]
			changes = append(changes, IndexChange{Path: []byte(path), Old: file.entry, New: executable})
			want[path] = stagedFile{executable, file.tag}
		}
		require.NoError(t, changeIndex(t.Context(), g, changes))
		got, err := listStaged(t.Context(), g)
		require.NoError(t, err)
		require.Equal(t, want, got, sparse)
	}
}
