// Package treetest keeps states in memory for tests, and copies them from and to real folders by the
// plainest means, so that it can serve as a reference.
package treetest

import (
	"bytes"
	"context"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// A Store holds trees and blobs. It is not safe for parallel use.
type Store struct {
	Reads int // of trees and blobs so far

	tb    testing.TB
	trees *Memory
	blobs map[tree.Hash][]byte
}

// New returns an empty store.
func New(tb testing.TB) *Store {
	return &Store{tb: tb, trees: NewMemory(nil), blobs: map[tree.Hash][]byte{}}
}

// Tree implements [tree.Source].
func (s *Store) Tree(ctx context.Context, hash tree.Hash) (tree.Tree, error) {
	s.Reads++
	return s.trees.Tree(ctx, hash)
}

// PutTree implements [tree.Sink], and refuses what a real store would.
func (s *Store) PutTree(ctx context.Context, t tree.Tree) (tree.Hash, error) {
	if _, err := tree.Decode(t.Encode()); err != nil {
		return tree.Hash{}, err
	}
	for _, e := range t {
		inside, err := tree.Load(ctx, s.trees, e.Subtree())
		if size, count := inside.Totals(); err != nil || e.Kind == tree.Dir && (size != e.Size || count != e.Count) {
			return tree.Hash{}, errs.Corrupt.Errorf("folder %q has no tree or the wrong totals", e.Name)
		}
	}
	return s.trees.PutTree(ctx, t)
}

// OpenBlob streams a blob.
func (s *Store) OpenBlob(_ context.Context, hash tree.Hash) (io.ReadCloser, error) {
	s.Reads++
	data, ok := s.blobs[hash]
	if !ok {
		return nil, errs.Corrupt.Errorf("no blob %s", hash)
	}
	return io.NopCloser(bytes.NewReader(data)), nil
}

// PutBytes stores a blob.
func (s *Store) PutBytes(_ context.Context, data []byte) (tree.Hash, error) {
	return s.file(data, 0).Hash, nil
}

// Lose drops the blob with this content.
func (s *Store) Lose(content string) { delete(s.blobs, tree.Sum([]byte(content))) }

func (s *Store) file(data []byte, mode uint32) tree.Entry {
	e := tree.Entry{Kind: tree.File, Mode: mode, Size: int64(len(data)), Hash: tree.Sum(data)}
	s.blobs[e.Hash] = bytes.Clone(data)
	return e
}

// Files describes a state by path. A value is a file's content, or starts with one of the marks below.
type Files map[string]string

// The marks.
const (
	Folder     = "<folder>" // an empty one
	Link       = "<link>"   // before the target
	Executable = "<755>"    // before the content
	Private    = "<600>"    // before the content
)

// Build stores a state in which every time is mtime.
func (s *Store) Build(files Files, mtime int64) tree.Hash {
	s.tb.Helper()
	b := tree.NewBuilder(s, tree.Empty)
	for _, path := range slices.Sorted(maps.Keys(files)) {
		var e tree.Entry
		switch value := files[path]; {
		case value == Folder:
			e = tree.Entry{Kind: tree.Dir, Mode: 0o755, Hash: tree.Empty}
		case strings.HasPrefix(value, Link):
			e = tree.Entry{Kind: tree.Link, Target: value[len(Link):]}
		case strings.HasPrefix(value, Executable):
			e = s.file([]byte(value[len(Executable):]), 0o755)
		case strings.HasPrefix(value, Private):
			e = s.file([]byte(value[len(Private):]), 0o600)
		default:
			e = s.file([]byte(value), 0o644)
		}
		e.MTime = mtime
		require.NoError(s.tb, b.Set(s.tb.Context(), path, e))
	}
	root, err := b.Finish(s.tb.Context())
	require.NoError(s.tb, err)
	return root
}

// Describe is the reverse of [Store.Build].
func (s *Store) Describe(root tree.Hash) Files {
	s.tb.Helper()
	files := Files{}
	require.NoError(s.tb, tree.Walk(s.tb.Context(), s.trees, root, func(path string, e tree.Entry) error {
		switch {
		case e.Kind == tree.Link:
			files[path] = Link + e.Target
		case e.Kind == tree.File:
			files[path] = map[uint32]string{0o755: Executable, 0o600: Private}[e.Mode] + string(s.blobs[e.Hash])
		case e.Hash == tree.Empty:
			files[path] = Folder
		}
		return nil
	}))
	return files
}

// Scan stores a real folder.
func (s *Store) Scan(dir string) tree.Hash {
	s.tb.Helper()
	return s.scan(dir).Hash
}

func (s *Store) scan(path string) (e tree.Entry) {
	info, err := os.Lstat(path)
	require.NoError(s.tb, err)
	switch mode := uint32(info.Mode().Perm()); info.Mode().Type() {
	case fs.ModeSymlink:
		e.Kind = tree.Link
		e.Target, err = os.Readlink(path)
	case fs.ModeDir:
		var t tree.Tree
		entries, errList := os.ReadDir(path)
		require.NoError(s.tb, errList)
		for _, entry := range entries {
			t = append(t, s.scan(filepath.Join(path, entry.Name())))
		}
		e.Kind, e.Mode = tree.Dir, mode
		e.Size, e.Count = t.Totals()
		e.Hash, err = s.PutTree(s.tb.Context(), t)
	default:
		var data []byte
		data, err = os.ReadFile(path)
		e = s.file(data, mode)
	}
	require.NoError(s.tb, err)
	e.Name, e.MTime = info.Name(), info.ModTime().UnixNano()
	return e
}

// Write makes a new real folder with a state's content and modes, and returns its path.
func (s *Store) Write(root tree.Hash) string {
	s.tb.Helper()
	dir := s.tb.TempDir()
	require.NoError(s.tb, tree.Walk(s.tb.Context(), s.trees, root, func(path string, e tree.Entry) error {
		path = filepath.Join(dir, path)
		switch e.Kind {
		case tree.Dir:
			return os.Mkdir(path, fs.FileMode(e.Mode))
		case tree.Link:
			return os.Symlink(e.Target, path)
		default:
			return os.WriteFile(path, s.blobs[e.Hash], fs.FileMode(e.Mode))
		}
	}))
	return dir
}
