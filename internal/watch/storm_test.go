package watch_test

import (
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"sandbox-mcp/internal/watch"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A storm makes random changes, of which many fail because the path is not of the right kind.
type storm struct {
	*rand.Rand
	root   string
	serial int
}

func (s *storm) path() string {
	path := s.root
	for range 1 + s.IntN(3) {
		path = filepath.Join(path, string(rune('a'+s.IntN(3))))
	}
	return path
}

func (s *storm) blow(n int) {
	for range n {
		s.serial++
		switch a, b := s.path(), s.path(); s.IntN(9) {
		case 0, 1, 2:
			_ = os.MkdirAll(filepath.Dir(a), 0o755)
			// Every version has its own length, so that a scan sees it whatever the clock's grain.
			_ = os.WriteFile(a, make([]byte, s.serial), 0o644)
		case 3:
			_ = os.RemoveAll(a)
		case 4, 5:
			_ = os.Rename(a, b)
		case 6:
			aside := filepath.Join(s.root, "aside")
			_, _, _ = os.Rename(a, aside), os.Rename(b, a), os.Rename(aside, b)
		case 7:
			_, _ = os.RemoveAll(a), os.MkdirAll(a, 0o755)
		case 8:
			_ = os.Symlink(strings.Repeat("./", s.serial)+"a", a)
		}
	}
}

func sizes(t *testing.T, root string) map[string]int64 {
	found := map[string]int64{}
	require.NoError(t, filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() {
			return err
		}
		info, err := d.Info()
		found[path[len(root)+1:]] = info.Size()
		return err
	}))
	return found
}

// A mirror knows a folder only through events.
type mirror map[string]int64

func (m mirror) follow(t *testing.T, root string, batch watch.Batch) {
	for _, e := range batch.Events {
		_, known := m[e.Path]
		require.Equal(t, e.Type != watch.Create, known, "%v", e)
		if m[e.Path] = -1; e.Type == watch.Delete {
			delete(m, e.Path)
		} else if info, err := os.Lstat(filepath.Join(root, e.Path)); err == nil {
			m[e.Path] = info.Size()
		}
	}
}

func TestEventsAddUpToAScan(t *testing.T) {
	for seed := range uint64(24) {
		polls, overlaps := seed%8 == 0, seed%2 == 1
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			s := &storm{Rand: rand.New(rand.NewPCG(seed, 2)), root: t.TempDir()}
			s.blow(20)
			w, err := watch.New(s.root, watch.Options{PollOnly: polls})
			require.NoError(t, err)
			defer w.Close()
			m := mirror(sizes(t, s.root))
			for range 25 {
				calm := make(chan struct{})
				go func() { defer close(calm); s.blow(1 + s.IntN(15)) }()
				for i := 0; overlaps && i < 4; i++ {
					m.follow(t, s.root, w.Flush())
				}
				<-calm
				m.follow(t, s.root, w.Flush())
				if overlaps {
					// A file that was away only while the mirror looked needs another look, not an event.
					now := sizes(t, s.root)
					for path := range m {
						m[path] = now[path]
					}
				}
				require.Equal(t, sizes(t, s.root), map[string]int64(m))
			}
		})
	}
}
