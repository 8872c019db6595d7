package ignore

import (
	"cmp"
	"sync"

	"sandbox-mcp/internal/files/gitindex"
	"sandbox-mcp/internal/files/tree"
)

// Options adjust a [Repo].
type Options struct {
	Global []string // the user's global patterns
	Cache  *Cache   // may be nil
}

// A Repo answers as git would in one state of a folder. It reads each file once, when first needed, so
// make a new one after the files change: that costs next to nothing. It is safe for parallel use.
//
// Nested repositories and submodules have their own rules and index. Ignore files count where there is
// no repository too. A repository whose index is damaged, or whose .git points out of the folder,
// is judged by its patterns alone.
type Repo struct {
	files   Files
	options Options

	mu       sync.Mutex
	scopes   map[string]*scope
	patterns int64 // bytes of ignore files so far
	err      error
	limitErr error // the first ignore file that was past a limit
}

// A scope holds the rules for the entries of one folder.
type scope struct {
	dir      string
	rules    *Patterns
	above    *scope // the nearest with rules in the same repository
	repo     *repository
	cost     int  // the rules here and above
	excluded bool // the folder matches, and so does everything in it
}

// NewRepo returns a matcher for files.
func NewRepo(files Files, options Options) *Repo {
	return &Repo{files: files, options: options, scopes: map[string]*scope{}}
}

// Ignored reports whether path is untracked and matched. A folder is ignored only if nothing beneath it
// is tracked, so a walk can skip it whole. It gives .git no special meaning: see [tree.InGit].
func (r *Repo) Ignored(path string, isDir bool) bool { return Sides{r}.Ignored(path, isDir) }

// Tracked reports whether git's index has the file at path.
func (r *Repo) Tracked(path string) bool { return r.tracked(path, false) }

// Err returns the first failure to read a file. The answers since then went without that file. If there
// was none, it gives errs.LimitExceeded for an ignore file that was too much to use.
func (r *Repo) Err() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return cmp.Or(r.err, r.limitErr)
}

// Sides are several states of one folder, such as a project and its workspace.
type Sides []*Repo

// Ignored reports whether path is matched on any side and tracked on none.
func (s Sides) Ignored(path string, isDir bool) bool {
	matched := false
	for _, r := range s {
		matched = matched || r.matched(path, isDir)
	}
	for _, r := range s {
		matched = matched && !r.tracked(path, isDir)
	}
	return matched
}

// Err returns the first [Repo.Err].
func (s Sides) Err() error {
	for _, r := range s {
		if err := r.Err(); err != nil {
			return err
		}
	}
	return nil
}

func (r *Repo) matched(path string, isDir bool) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	dir, _ := tree.Split(path)
	return path != "" && r.scope(dir).matches(path, isDir)
}

func (r *Repo) tracked(path string, isDir bool) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	dir, _ := tree.Split(path)
	repo := r.scope(dir).repo
	return r.index(repo).Tracks(repo.relative(repo.dir, path), isDir)
}

func (r *Repo) scope(dir string) *scope {
	if s, ok := r.scopes[dir]; ok {
		return s
	}
	s := &scope{dir: dir}
	if dir == "" {
		s.repo = r.openRepository("")
	} else {
		r.inherit(s)
	}
	if !s.excluded {
		s.rules = r.loadWithinLimit(s, tree.Join(dir, ".gitignore"), s.repo.fold)
	}
	r.scopes[dir] = s
	return s
}

// inherit gives s the rules of the folder above it, unless it is the top of another repository.
func (r *Repo) inherit(s *scope) {
	up, _ := tree.Split(s.dir)
	parent := r.scope(up)
	s.excluded = parent.matches(s.dir, true)
	// What a package manager clones into an ignored folder is ignored with it, unlike a submodule.
	if r.stat(tree.Join(s.dir, ".git")).Exists() &&
		(!s.excluded || r.index(parent.repo).Has(parent.repo.relative(parent.repo.dir, s.dir))) {
		s.repo, s.excluded = r.openRepository(s.dir), false
		return
	}
	s.repo, s.above, s.cost = parent.repo, parent, parent.cost
	if parent.rules.Empty() {
		s.above = parent.above
	}
}

// loadWithinLimit returns a file's rules. It returns none if they would bring the folder past maxRules.
func (r *Repo) loadWithinLimit(s *scope, path string, fold bool) *Patterns {
	rules := r.load(path, asPatterns, fold).patterns
	if rules.Empty() {
		return nil
	}
	if s.cost+len(rules.rules) > maxRules {
		r.exceedLimit(path)
		return nil
	}
	s.cost += len(rules.rules)
	return rules
}

func (s *scope) matches(path string, isDir bool) bool {
	if s.excluded {
		return true
	}
	for at := s; at != nil; at = at.above {
		if matched, decided := at.rules.decide(s.repo.relative(at.dir, path), isDir); decided {
			return matched
		}
	}
	path = s.repo.relative(s.repo.dir, path)
	if matched, decided := s.repo.exclude.decide(path, isDir); decided {
		return matched
	}
	return s.repo.global.MatchEntry(path, isDir)
}

// cacheBudget bounds a [Cache], in bytes of the files that were parsed.
const cacheBudget = 32 << 20

// A Cache keeps parsed ignore files and indexes by the hash of their content, for any number of
// [Repo] values at once. The zero Cache is ready, and a nil one keeps nothing.
type Cache struct {
	mu     sync.Mutex
	parsed map[cacheKey]parsed
	weight int64
}

type cacheKey struct {
	hash tree.Hash
	role role
	fold bool
}

// A role is what a file is read as.
type role uint8

const (
	asPatterns role = iota
	asIndex
	asConfig
	asPointer
)

// parsed holds the field of its file's role.
type parsed struct {
	patterns   *Patterns
	index      *gitindex.Index
	ignoreCase bool
	pointer    string
}

func (c *Cache) get(key cacheKey) (parsed, bool) {
	if c == nil {
		return parsed{}, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	p, ok := c.parsed[key]
	return p, ok
}

func (c *Cache) put(key cacheKey, p parsed, size int64) {
	// A byte of a pattern becomes a token of this many.
	const tokenSize, entryOverhead = 16, 256
	if key.role == asPatterns {
		size *= tokenSize
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// Starting afresh is rare, and costs one more parse of each file that is still in use.
	c.weight += size + entryOverhead
	if c.parsed == nil || c.weight > cacheBudget {
		c.parsed, c.weight = map[cacheKey]parsed{}, size
	}
	c.parsed[key] = p
}
