package sandbox_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/sandboxtest"
	"sandbox-mcp/test/testenv"
)

// A forking is a sandbox that has been forked once, and its spare.
type forking struct {
	*sandboxtest.Site
	t      *testing.T
	m      *sandbox.Manager
	cfg    *config.Loaded
	parent *sandbox.Conn
	spare  string
}

func newForking(t *testing.T, prepare string) forking {
	t.Parallel()
	testenv.Slow(t)
	site := sandboxtest.New(t, "")
	f := forking{Site: site, t: t, m: site.Manager(sandbox.Options{}), cfg: site.Config("")}
	f.parent = ensure(t, f.m, f.cfg)
	sh(t, f.parent, prepare)
	f.fork(f.m, f.parent)
	require.Eventually(t, func() bool {
		found, _ := filepath.Glob(filepath.Join(f.State, "spares", strings.Repeat("[0-9a-f]", 32)))
		f.spare = strings.Join(found, "")
		return f.spare != ""
	}, time.Minute, 20*time.Millisecond)
	return f
}

func (f forking) fork(m *sandbox.Manager, from *sandbox.Conn) *sandbox.Conn {
	conn, err := m.Fork(f.t.Context(), f.cfg, from, "", "", sandbox.Choices{})
	require.NoError(f.t, err)
	return conn
}

func TestOnlyOneForkOfTheSameTenantTakesASpare(t *testing.T) {
	f := newForking(t, `mkdir -p target ~/.cache/pip; touch target/CACHEDIR.TAG
		for d in . target ~/.cache/pip; do for f in same changed gone; do echo old > $d/$f; done; done; printf 'gone\ntarget' > .gitignore
		git init -q; git add .; git -c user.name=T -c user.email=t@example.com commit -qm start`)
	var inSpare []string
	require.NoError(t, filepath.Walk(f.spare, func(_ string, info os.FileInfo, err error) error {
		inSpare = append(inSpare, inodeOf(info))
		return err
	}))
	assert.Empty(t, sh(t, f.parent, "ls "+f.spare+" 2>/dev/null || true"), "a sandbox cannot see it")
	sh(t, f.parent, "for d in . target ~/.cache/pip; do cp -p $d/changed /tmp; echo new > $d/changed; touch -r /tmp/changed $d/changed; rm $d/gone; echo > $d/added; done")

	other := f.Manager(sandbox.Options{})
	stranger, err := other.Ensure(t.Context(), f.cfg, sandbox.Ref{Tenant: "stranger", Name: "default"})
	require.NoError(t, err)
	f.fork(other, stranger)
	require.DirExists(t, f.spare)

	patched, usual := f.fork(other, ensure(t, other, f.cfg)), f.fork(f.m, f.parent)
	for inode := range strings.FieldsSeq(sh(t, patched, "stat -c %i same target/same ~/.cache/pip/same")) {
		assert.Contains(t, inSpare, inode)
	}
	const list = `git diff-files --name-only; find . ~/.cache/pip -mindepth 1 -name .git -prune -o -printf '%p %m %T@ ' -type f -exec md5sum {} ';' -o -printf '\n' | sort`
	assert.Equal(t, sh(t, usual, list), sh(t, patched, list))
	assert.Equal(t, sh(t, f.parent, list), sh(t, patched, list))
}

func TestASpareIsDeleted(t *testing.T) {
	t.Parallel()
	for name, cause := range map[string]func(*testing.T, forking){
		"when idle":        func(_ *testing.T, f forking) { f.Advance(time.Hour) },
		"with its process": func(t *testing.T, f forking) { require.NoError(t, f.m.Close()) },
		"with its parent": func(t *testing.T, f forking) {
			_, err := f.m.Destroy(t.Context(), f.cfg, first)
			require.NoError(t, err)
		},
		"by gc, and not by another's timer": func(t *testing.T, f forking) {
			other, left := f.Manager(sandbox.Options{}), filepath.Join(f.State, "spares/of-a-dead-process")
			require.NoError(t, os.Mkdir(left, 0o700))
			cleanUpAndMeasure := func(options sandbox.CleanUpOptions) int64 {
				_, err := other.Cleaner.CleanUp(t.Context(), f.cfg, options)
				require.NoError(t, err)
				size, err := other.Reader.DiskUse(t.Context(), f.cfg, first)
				require.NoError(t, err)
				return size
			}
			withSpare := cleanUpAndMeasure(sandbox.CleanUpOptions{Timer: true})
			assert.NoDirExists(t, left)
			assert.Greater(t, withSpare-cleanUpAndMeasure(sandbox.CleanUpOptions{}), int64(900_000))
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newForking(t, "head -c 1000000 /dev/urandom > file")
			cause(t, f)
			require.Eventually(t, func() bool {
				entries, err := os.ReadDir(filepath.Dir(f.spare))
				return err == nil && len(entries) == 0
			}, time.Minute, 20*time.Millisecond)
		})
	}
}

func inodeOf(info os.FileInfo) string { return fmt.Sprint(info.Sys().(*syscall.Stat_t).Ino) }
