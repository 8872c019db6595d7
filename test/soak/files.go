//go:build linux

package soak

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// The agent and the user each change a folder of their own, so that a merge has one right result.
const (
	agentArea = "agent"
	userArea  = "user"

	folders        = 4
	filesPerFolder = 10
	// largeFile is past the size up to which the store keeps content in its database.
	largeFile = 400 << 10
)

func populate(random *rand.Rand, project, area string) error {
	for n := range folders * filesPerFolder {
		path := filepath.Join(project, area, fmt.Sprintf("d%d/f%d", n%folders, n/folders))
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, noise(random, random.IntN(4000)), 0o644)); err != nil {
			return err
		}
	}
	return nil
}

func noise(random *rand.Rand, size int) []byte {
	var data []byte
	for len(data) < size {
		data = binary.LittleEndian.AppendUint64(data, random.Uint64())
	}
	return data
}

// changes returns a script that edits, adds and removes files in an area, changes a mode and a link,
// and swaps a file with a folder.
func changes(random *rand.Rand, area string) string {
	file := func() string { return fmt.Sprintf("d%d/f%d", random.IntN(folders), random.IntN(filesPerFolder)) }
	steps := []string{"set -e", "cd " + area}
	for range 5 + random.IntN(20) {
		steps = append(steps, fmt.Sprintf("echo %d >> %s", random.Uint64(), file()))
	}
	steps = append(steps, fmt.Sprintf("rm -rf %s shape", file()))
	switch random.IntN(4) {
	case 0:
		steps = append(steps, fmt.Sprintf("ln -s %s shape", file()))
	case 1:
		steps = append(steps, fmt.Sprintf("mkdir -p shape/a; echo %d > shape/a/b", random.Uint64()))
	case 2:
		steps = append(steps, fmt.Sprintf("head -c %d /dev/urandom > shape", largeFile))
	default:
		steps = append(steps, fmt.Sprintf("echo %d > shape; chmod +x shape", random.Uint64()))
	}
	return strings.Join(steps, "\n")
}

// A listing maps each path below a folder to its kind, mode and content. In place of the files of .git, it has
// the entries of the index and of each branch: see [placed].
type listing map[string]string

func list(folder string) (listing, error) {
	found := listing{}
	return found, filepath.WalkDir(folder, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == folder {
			return err
		}
		if path == filepath.Join(folder, ".git") {
			return cmp.Or(found.addRepository(folder), fs.SkipDir)
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		var content string
		if info.Mode().IsRegular() {
			var data []byte
			data, err = os.ReadFile(path)
			content = fmt.Sprintf("%x", sha256.Sum256(data))
		} else if info.Mode()&fs.ModeSymlink != 0 {
			content, err = os.Readlink(path)
		}
		found[path[len(folder)+1:]] = info.Mode().String() + " " + content
		return err
	})
}

// with returns l with one area taken from another listing.
func (l listing) with(area string, from listing) listing {
	mixed := maps.Clone(l)
	maps.DeleteFunc(mixed, func(path, _ string) bool { return strings.HasPrefix(path, area+"/") })
	for path, value := range from {
		if strings.HasPrefix(path, area+"/") {
			mixed[path] = value
		}
	}
	return mixed
}

// differences returns the paths at which two listings differ.
func (l listing) differences(other listing) []string {
	both := maps.Clone(l)
	maps.Copy(both, other)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(both)), func(path string) bool { return l[path] == other[path] })
}

// expect makes sure that a folder is wholly in one of some states.
func expect(folder string, states ...listing) error {
	found, err := list(folder)
	if err != nil {
		return err
	}
	var misses []string
	for _, state := range states {
		if maps.Equal(found, state) {
			return nil
		}
		misses = append(misses, fmt.Sprint(found.differences(state)))
	}
	return fmt.Errorf("%s differs from each state that it may be in: at %s", folder, strings.Join(misses, ", or at "))
}
