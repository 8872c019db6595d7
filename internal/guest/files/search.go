package files

import (
	"cmp"
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/bmatcuk/doublestar/v4"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/guest/wire/content"
	"sandbox-mcp/internal/support/errs"
)

const (
	searchBatch    = 128 // files that are searched in parallel
	maxSearchBytes = 1 << 20
	matchCost      = 12 // of a result's line, beside its path and text
	maxIgnored     = 5  // that a result names
)

// A search is one walk. Its paths are absolute and without links.
type search struct {
	request          wire.SearchRequest
	root, dir, start string
	globs            []string     // the readings of the request's glob
	negated          bool         // the files that fit it are left out
	named            string       // an ignored path that the glob starts with, and that is searched all the same
	rules            *ignore.Repo // nil where nothing is ignored
	greps            []*content.Grep
	pending          []string
	budget           int
	result           wire.SearchResult
}

func (f *server) search(ctx context.Context, request wire.SearchRequest) (wire.SearchResult, error) {
	s, err := f.newSearch(request)
	if err != nil {
		return wire.SearchResult{}, err
	}
	file, info, err := openResolved(s.start, request.Path.Name)
	if err != nil {
		return wire.SearchResult{}, err
	}
	_ = file.Close()
	if tree.Within(s.start, s.root) && info.IsDir() {
		root, err := os.OpenRoot(s.root)
		if err != nil {
			return wire.SearchResult{}, err
		}
		defer root.Close()
		s.rules = ignore.NewRepo(ignore.Folder(root), ignore.Options{Global: request.Ignore})
		if inside := relative(s.root, s.start); inside != "." && (tree.InGit(inside) || s.rules.Ignored(inside, true)) {
			s.rules = nil
		}
	}
	err = filepath.WalkDir(s.start, func(path string, entry fs.DirEntry, unreadable error) error {
		if unreadable != nil {
			return ctx.Err()
		}
		return s.visit(ctx, path, entry)
	})
	s.grepPending(ctx)
	if (s.result.Files == 0 || s.negated) && !doublestar.ValidatePattern(s.request.Glob) {
		return s.result, errs.InvalidArgument.Errorf("glob %q is malformed, and is no file's name; one looks like **/*.{go,md}", request.Glob)
	}
	s.result.Start = s.start
	return s.result, cmp.Or(err, ctx.Err())
}

func (f *server) newSearch(request wire.SearchRequest) (*search, error) {
	request.Path.Name = cmp.Or(request.Path.Name, ".")
	request.Glob = strings.TrimPrefix(request.Glob, "./")
	if request.IgnoreCase {
		request.Glob = strings.ToLower(request.Glob)
	}
	// Without a star, the exclamation mark is more likely a part of a name.
	negated := strings.HasPrefix(request.Glob, "!") && strings.Contains(request.Glob, "*")
	if negated {
		request.Glob = request.Glob[1:]
	}
	s := &search{request: request, globs: readings(request.Glob), negated: negated, budget: min(cmp.Or(request.MaxBytes, wire.DefaultRead), maxSearchBytes)}
	for i := 0; request.Pattern != "" && i < cap(threads.Disk); i++ {
		grep, err := content.NewGrep(request)
		if err != nil {
			return nil, err
		}
		s.greps = append(s.greps, grep)
	}
	var rootErr, dirErr, startErr error
	s.root, rootErr = f.resolve(wire.Path{Name: "."}, true)
	s.dir, dirErr = f.resolve(wire.Path{Dir: request.Path.Dir, Name: "."}, true)
	s.start, startErr = f.resolve(request.Path, true)
	return s, cmp.Or(rootErr, dirErr, startErr)
}

// readings returns the valid ways to take a glob. Brackets, braces and backslashes also occur in names, such as
// app/[id]/page.tsx, so each kind may be a part of the glob's syntax or stand for itself.
func readings(glob string) []string {
	globs := []string{glob}
	if strings.Contains(glob, "/") && !strings.Contains(filepath.Base(glob), "*") {
		globs = append(globs, strings.TrimSuffix(glob, "/")+"/**") // It may name a folder.
	}
	for _, signs := range []string{`\`, "[]", "{}"} {
		if !strings.ContainsAny(glob, signs) {
			continue
		}
		for _, reading := range globs {
			for _, sign := range strings.Split(signs, "") {
				reading = strings.ReplaceAll(reading, sign, `\`+sign)
			}
			globs = append(globs, reading)
		}
	}
	return slices.DeleteFunc(globs, func(glob string) bool { return !doublestar.ValidatePattern(glob) })
}

func relative(folder, path string) string {
	rel, _ := filepath.Rel(folder, path) // Both are absolute.
	return rel
}

func (s *search) visit(ctx context.Context, path string, entry fs.DirEntry) error {
	if entry.IsDir() {
		threads.Disk.Yield()
	}
	switch {
	case s.result.Truncated:
		return fs.SkipAll
	case path != s.start && s.skips(path, entry):
		if entry.IsDir() {
			return fs.SkipDir
		}
	case entry.IsDir() || !s.globMatches(path):
	case s.greps == nil:
		s.result.Files++
		if shown := s.show(path); s.spend(len(shown)) {
			s.result.Paths = append(s.result.Paths, shown)
		}
	case entry.Type().IsRegular():
		s.result.Files++
		s.pending = append(s.pending, path)
		if len(s.pending) == searchBatch {
			s.grepPending(ctx)
		}
	}
	return ctx.Err()
}

func (s *search) skips(path string, entry fs.DirEntry) bool {
	if tree.InGit(entry.Name()) || strings.HasPrefix(entry.Name(), folder.TempPrefix) || inGuestProc(path) {
		return true
	}
	if slices.Contains([]string{"/proc", "/sys", "/dev"}, path) {
		return true
	}
	// Finding a folder's ignore rules costs a step for each one above it.
	if strings.Count(path[len(s.start):], "/") > tree.MaxDepth {
		return true
	}
	if s.rules == nil || s.named != "" && tree.Within(path, s.named) || !s.rules.Ignored(relative(s.root, path), entry.IsDir()) {
		return false
	}
	startsGlob := func(name string) bool { return strings.HasPrefix(s.request.Glob+"/", s.fold(name)+"/") }
	if !s.negated && slices.ContainsFunc([]string{path, relative(s.start, path), s.show(path)}, startsGlob) {
		s.named = path
		return false
	}
	if len(s.result.Ignored) < maxIgnored && (entry.IsDir() || s.globMatches(path)) {
		s.result.Ignored = append(s.result.Ignored, s.show(path))
	}
	return true
}

// globMatches accepts a glob that is relative to the searched folder, or to the folder that results are relative to.
func (s *search) globMatches(path string) bool {
	glob := s.request.Glob
	if glob == "" {
		return true
	}
	names := []string{filepath.Base(path)}
	if filepath.IsAbs(glob) {
		names = []string{path}
	} else if strings.Contains(glob, "/") {
		names = []string{relative(s.start, path), s.show(path)}
	}
	return s.negated != slices.ContainsFunc(names, func(name string) bool {
		return slices.ContainsFunc(s.globs, func(glob string) bool { return doublestar.MatchUnvalidated(glob, s.fold(name)) })
	})
}

// fold gives a name the case of the request's glob.
func (s *search) fold(name string) string {
	if s.request.IgnoreCase {
		return strings.ToLower(name)
	}
	return name
}

func (s *search) show(path string) string {
	if tree.Within(path, s.root) {
		return relative(s.dir, path)
	}
	return path
}

// spend reports whether a result of this size still fits.
func (s *search) spend(size int) bool {
	s.budget -= size + matchCost
	s.result.Truncated = s.budget < 0
	return !s.result.Truncated
}

func (s *search) grepPending(ctx context.Context) {
	found := make([][]wire.Match, len(s.pending))
	var next, unreadable atomic.Int64
	var workers sync.WaitGroup
	for _, grep := range s.greps {
		workers.Go(func() {
			for i := next.Add(1) - 1; i < int64(len(found)); i = next.Add(1) - 1 {
				threads.Disk.Do(func() { found[i] = s.grepFile(ctx, grep, s.pending[i], &unreadable) })
			}
		})
	}
	threads.Disk.Without(workers.Wait)
	s.pending = s.pending[:0]
	s.result.Unreadable += int(unreadable.Load())
	for _, match := range slices.Concat(found...) {
		if !s.spend(len(match.Path) + len(match.Text)) {
			return
		}
		s.result.Matches = append(s.result.Matches, match)
	}
}

// grepFile passes over a file that it cannot read.
func (s *search) grepFile(ctx context.Context, grep *content.Grep, path string, unreadable *atomic.Int64) []wire.Match {
	file, _, err := openResolved(path, path)
	if err != nil {
		return nil
	}
	defer file.Close()
	var matches []wire.Match
	shown, room := s.show(path), s.budget
	missed, _ := grep.Find(cancellable{file, ctx}, path == s.start, func(match wire.Match) bool {
		match.Path = shown
		matches, room = append(matches, match), room-len(shown)-len(match.Text)-matchCost
		return room >= 0
	})
	if missed {
		unreadable.Add(1)
	}
	return matches
}
