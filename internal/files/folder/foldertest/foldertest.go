// Package foldertest changes real folders at random, and lists them without the product's scanner.
package foldertest

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// Temp returns a folder that is removed after the test, whatever the modes in it. It tries more than once,
// since a guest that ends by itself may write its index there just then.
func Temp(tb testing.TB) string {
	tb.Helper()
	dir := tb.TempDir()
	tb.Cleanup(func() {
		for tries := 0; tries < 5 && os.RemoveAll(dir) != nil; tries++ { // TempDir reports a last failure.
			_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, _ error) error {
				if entry != nil && entry.IsDir() {
					_ = os.Chmod(path, 0o700)
				}
				return nil
			})
		}
	})
	return dir
}

// Put writes a file, and makes its parents.
func Put(tb testing.TB, root, path, content string) {
	tb.Helper()
	path = filepath.Join(root, path)
	require.NoError(tb, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(tb, os.WriteFile(path, []byte(content), 0o644))
}

// Get returns a file's content.
func Get(tb testing.TB, root, path string) string {
	tb.Helper()
	content, err := os.ReadFile(filepath.Join(root, path))
	require.NoError(tb, err)
	return string(content)
}

// List describes every path beneath root by its kind, mode and content, and with times by its time too.
func List(tb testing.TB, root string, times bool) map[string]string {
	tb.Helper()
	found := map[string]string{}
	require.NoError(tb, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err != nil || path == root {
			return err
		}
		description := info.Mode().String()
		switch {
		case info.Mode().IsRegular():
			content, err := os.ReadFile(path)
			if err != nil {
				return err
			}
			description += fmt.Sprintf(" %x", sha256.Sum256(content))
		case info.Mode()&fs.ModeSymlink != 0:
			if description, err = os.Readlink(path); err != nil {
				return err
			}
		case !info.IsDir():
			return nil
		}
		if times {
			description += fmt.Sprint(" ", info.ModTime().UnixNano())
		}
		found[strings.TrimPrefix(path, root+"/")] = description
		return nil
	}))
	return found
}

// Stir makes n random changes beneath root: to files, folders, links, pipes, modes and names. It leaves
// everything readable, and alone what is not under one of its own few names.
func Stir(random *rand.Rand, root string, n int) {
	for range n {
		path, other := pick(random, root), pick(random, root)
		// Many of these fail, since the path is of the wrong kind. That is part of the mix.
		switch random.IntN(14) {
		case 0, 1, 2:
			_ = os.MkdirAll(filepath.Dir(path), 0o755)
			write(path, os.O_TRUNC, fmt.Sprintf("%04d\n", random.IntN(10000)))
		case 3:
			write(path, os.O_APPEND, strings.Repeat("\x00\xff", random.IntN(3)*random.IntN(100_000)))
		case 4, 5:
			_ = os.MkdirAll(path, 0o755)
		case 6:
			remove(path)
		case 7:
			_ = os.Symlink([]string{"missing", "/no/where", "caf\xe9/x"}[random.IntN(3)], path)
		case 8:
			_ = os.Rename(path, other)
		case 9:
			if aside := filepath.Join(root, "aside"); os.Rename(path, aside) == nil {
				_ = os.Rename(other, path)
				_ = os.Rename(aside, other)
			}
		case 10:
			if info, err := os.Lstat(path); err == nil && info.Mode()&fs.ModeSymlink == 0 {
				_ = os.Chmod(path, []fs.FileMode{0o755, 0o700, 0o555, 0o777, 0o750 | fs.ModeSticky}[random.IntN(5)])
			}
		case 11:
			remove(path)
			_ = os.Mkdir(path, 0o755)
			write(filepath.Join(path, "a"), os.O_TRUNC, "again\n")
		case 12:
			_ = syscall.Mkfifo(path, 0o644)
		case 13:
			write(path, os.O_TRUNC, "")
		}
	}
}

func pick(random *rand.Rand, path string) string {
	names := []string{"a", "b", "a b", "caf\xe9", "-\n"}
	for range 1 + random.IntN(3) {
		path = filepath.Join(path, names[random.IntN(len(names))])
	}
	return path
}

func write(path string, flag int, content string) {
	if file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|syscall.O_NONBLOCK|syscall.O_NOFOLLOW|flag, 0o644); err == nil {
		_, _ = file.WriteString(content)
		_ = file.Close()
	}
}

// remove looks first, since RemoveAll would open a parent that is a pipe, and wait for ever.
func remove(path string) {
	if _, err := os.Lstat(path); err == nil {
		_ = os.RemoveAll(path)
	}
}
