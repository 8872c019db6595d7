package folder

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"math"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
)

const (
	asidePrefix = TempPrefix + "set-aside-"
	// asideRounds bounds the work against a process that goes on filling the folder.
	asideRounds = 32
	// tooDeep is the number of files that a folder counts for if it nests too deep. It is past any limit.
	tooDeep = 1 << 40
)

// SetAside brings a workspace within the limits by moving its largest parts into a new folder in it, which
// scans and git pass over. It deletes nothing. It returns that folder's name and the paths that it moved.
func SetAside(ctx context.Context, root string, rules Rules, leaveGit bool) (aside string, moved []string, _ error) {
	x := NewOwnIndex(root)
	aside = asidePrefix + strings.ToLower(rand.Text()[:6])
	dir, err := os.OpenRoot(root)
	if err != nil {
		return aside, nil, err
	}
	defer dir.Close()
	for range asideRounds {
		before := len(moved)
		err := x.withCursor(ctx, func(at *cursor) error {
			m := meter{root, at, rules, ignore.Compile(rules.Exclude), ignore.Compile(rules.Caches)}
			paths, err := m.excess(ctx, leaveGit)
			for i := 0; i < len(paths) && err == nil; i++ {
				to := path.Join(aside, paths[i])
				if err = errors.Join(dir.MkdirAll(path.Dir(to), 0o755), dir.Rename(paths[i], to)); err == nil {
					moved = append(moved, paths[i])
				}
			}
			return err
		})
		if err != nil {
			return aside, moved, err
		}
		if len(moved) == before {
			break
		}
	}
	if len(moved) == 0 || slices.Contains(moved, ".gitignore") {
		return aside, moved, nil
	}
	return aside, moved, dir.WriteFile(aside+"/.gitignore", []byte("*\n"), 0o644)
}

// A meter measures sizes and counts as a scan would, but reads no file.
type meter struct {
	root            string
	at              *cursor
	rules           Rules
	exclude, caches *ignore.Patterns
}

// A usage is what a path takes. The numbers are floats, since sparse files can overflow an integer.
type usage struct {
	path        string
	size, count float64
	mtime       int64
	bulk        string // a path below it that accounts for nearly all of it, if there is one
}

// share is the part of the limits that a usage takes, where 1 is all.
func (m meter) share(u usage) float64 {
	return max(u.size/float64(cmp.Or(m.rules.MaxSize, math.MaxInt64)), u.count/float64(cmp.Or(m.rules.MaxFiles, tooDeep-1)))
}

// excess returns the next paths to move, and none once the folder is within the limits.
func (m meter) excess(ctx context.Context, leaveGit bool) (paths []string, _ error) {
	names, err := readNames(m.at.root, 0)
	if err != nil {
		return nil, err
	}
	total, parts, err := m.folder(ctx, "", names)
	// Among many small parts, the newest are the likely cause.
	const small = 0.1
	if i := slices.IndexFunc(parts, func(u usage) bool { return m.share(u) < small*m.share(total) }); i >= 0 {
		slices.SortStableFunc(parts[i:], func(a, b usage) int { return cmp.Compare(b.mtime, a.mtime) })
	}
	for _, part := range parts {
		switch {
		case m.share(total) <= 1 || leaveGit && tree.InGit(part.path):
			return paths, nil
		case part.bulk != "" && (!leaveGit || !tree.InGit(part.bulk)):
			return append(paths, part.bulk), nil // The rest of it may still be the largest, so measure again.
		}
		paths, total.size, total.count = append(paths, part.path), total.size-part.size, total.count-part.count
	}
	return paths, err
}

// folder returns the sum of a folder's entries, and each of them, the largest first.
func (m meter) folder(ctx context.Context, dir string, names []string) (total usage, parts []usage, _ error) {
	for _, name := range names {
		if strings.HasPrefix(name, TempPrefix) {
			continue
		}
		part, err := m.entry(ctx, tree.Join(dir, name))
		if err != nil {
			return total, nil, err
		}
		if part.count > 0 {
			parts, total.size, total.count = append(parts, part), total.size+part.size, total.count+part.count
		}
	}
	slices.SortStableFunc(parts, func(a, b usage) int { return cmp.Compare(m.share(b), m.share(a)) })
	return total, parts, ctx.Err()
}

func (m meter) entry(ctx context.Context, path string) (usage, error) {
	e, names, err := m.at.describe(path)
	isDir := e.Kind == tree.Dir
	switch {
	case gone(err) || errors.Is(err, fs.ErrPermission):
		return usage{}, nil
	case err != nil || !e.Exists() || m.exclude.MatchEntry(path, isDir) || m.caches.MatchEntry(path, isDir) || IsCache(filepath.Join(m.root, path), names):
		return usage{}, pathError("measure", path, err)
	case !isDir:
		return usage{path: path, size: float64(e.Size), count: 1, mtime: e.MTime}, nil
	case strings.Count(path, "/")+1 >= tree.MaxDepth:
		return usage{path: path, count: tooDeep}, nil
	}
	total, parts, err := m.folder(ctx, path, names)
	total.path, total.count, total.mtime = path, total.count+1, e.MTime
	const nearlyAll = 0.9
	if len(parts) > 0 && m.share(parts[0]) >= nearlyAll*m.share(total) {
		total.bulk = parts[0].bulk
		if total.bulk == "" && len(parts) > 1 {
			total.bulk = parts[0].path
		}
	}
	return total, err
}

// IsCache reports whether scans would take the folder at path, with these sorted names in it, for a cache.
func IsCache(path string, names []string) bool {
	if !slices.Contains(names, CacheTag) {
		return false
	}
	fd, err := openAt(unix.AT_FDCWD, path, dirFlags, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return isCache(fd, names)
}
