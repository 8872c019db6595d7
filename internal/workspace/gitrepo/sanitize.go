package gitrepo

import (
	"context"
	"fmt"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/workspace/treeedit"
)

const (
	// maxRemembered bounds each of a Sanitizer's caches, in entries of under 100 bytes.
	maxRemembered = 1 << 17
	// maxIncludes is how deeply git lets configuration files include each other.
	maxIncludes = 10
)

// A Scan stores a folder of the host in the batch of the same call, and returns its state.
type Scan = func(ctx context.Context, hostDir string) (tree.Hash, error)

// A Sanitizer turns the project's files into what a sandbox should get. It remembers what needed no change, so that a
// repeated run costs only what differs. It is safe for parallel use.
type Sanitizer struct {
	project string

	mu       sync.Mutex
	gits     map[tree.Hash][]string // for a folder, the paths of the .git entries beneath it
	clean    map[tree.Hash]struct{} // logs, and folders of them, that hold no credential
	marked   map[string]markedIndex // by checkout
	warnings []string
}

// NewSanitizer returns a sanitizer for the project at that path on the host.
func NewSanitizer(project string) *Sanitizer {
	return &Sanitizer{project: resolved(project), marked: map[string]markedIndex{}}
}

// Sanitize returns the state root with every repository in it made fit for a sandbox. Credentials and stale locks are
// removed, and borrowed objects are copied in. A worktree or submodule whose repository lies outside the project gets a
// private copy as its .git, provided that the repository confirms the link.
func (v *Sanitizer) Sanitize(ctx context.Context, batch merge.Batch, root tree.Hash, scan Scan) (tree.Hash, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.gits == nil || len(v.gits) > maxRemembered || len(v.clean) > maxRemembered {
		v.gits, v.clean = map[tree.Hash][]string{}, map[tree.Hash]struct{}{}
	}
	v.warnings = nil
	w := &sanitizeRun{Sanitizer: v, writer: newWriter(ctx, batch), scan: scan}
	w.root = w.EditState(root)
	for _, at := range w.findGitDirs(treeedit.Folder(root), 0) {
		if e := w.Lookup(root, at); e.Kind == tree.Dir {
			w.root.Change(at, e, w.repository(e, filepath.Join(v.project, at)))
		} else if e.Kind == tree.File && e.Size <= maxConfig {
			w.gitFile(at, e)
		}
	}
	result := w.root.Done()
	if w.Err != nil {
		// After a failure the reader returns zero values, so the cache may be wrong.
		v.gits = nil
		return tree.Hash{}, fmt.Errorf("prepare the project's git folders: %w", w.Err)
	}
	return result.Hash, nil
}

// Warnings says where git will not work in the result of the latest run, and why.
func (v *Sanitizer) Warnings() []string {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.Clone(v.warnings)
}

// A sanitizeRun is one call of [Sanitizer.Sanitize].
type sanitizeRun struct {
	*Sanitizer
	*writer
	scan      Scan
	root      *treeedit.Draft
	externals []externalGitDir
}

// findGitDirs returns the paths of the .git entries beneath dir, an outer one before those within its folder.
func (w *sanitizeRun) findGitDirs(dir tree.Entry, depth int) []string {
	found, known := w.gits[dir.Hash]
	if known || depth >= tree.MaxDepth {
		return found
	}
	listing := w.List(dir)
	if listing.Find(".git").Exists() {
		found = append(found, ".git")
	}
	for _, e := range listing {
		if e.Kind == tree.Dir && e.Name != ".git" {
			for _, inner := range w.findGitDirs(e, depth+1) {
				found = append(found, e.Name+"/"+inner)
			}
		}
	}
	w.gits[dir.Hash] = found
	return found
}

// repository returns a git folder as a sandbox gets it. Host is where its objects folder really is.
func (w *sanitizeRun) repository(dir tree.Entry, host string) tree.Entry {
	d := w.Edit(dir)
	for _, e := range w.List(dir) {
		switch {
		// A lock that the user's git held during the scan would never be released in the copy.
		case e.IsLeaf() && (strings.HasSuffix(e.Name, ".lock") || e.Name == "gc.pid" || containsAny(e.Name, "credentials")):
			d.Set(e.Name, tree.Entry{})
		case e.Name == "config" || strings.HasPrefix(e.Name, "config."):
			w.scrubConfigFile(d, e.Name, map[string]bool{})
		case e.Name == "FETCH_HEAD" || e.Name == "logs":
			d.Change(e.Name, e, w.scrubLog(e, 0))
		case e.Name == "objects":
			d.Change(e.Name, e, w.withBorrowed(e, filepath.Join(host, e.Name), 0))
		case e.Name == "modules" || e.Name == "worktrees":
			d.Change(e.Name, e, w.repositories(e, filepath.Join(host, e.Name)))
		}
	}
	return d.Done()
}

func (w *sanitizeRun) repositories(dir tree.Entry, host string) tree.Entry {
	d := w.Edit(dir)
	for _, e := range w.List(dir) {
		inner := filepath.Join(host, e.Name)
		if w.isGitDir(e) || w.At(e, "config").Kind == tree.File {
			d.Change(e.Name, e, w.repository(e, inner))
		} else if e.Kind == tree.Dir {
			d.Change(e.Name, e, w.repositories(e, inner))
		}
	}
	return d.Done()
}

// scrubConfigFile cleans a configuration file, and those in the same git folder that it includes.
func (w *sanitizeRun) scrubConfigFile(d *treeedit.Draft, name string, seen map[string]bool) {
	file := w.At(d.Dir, name)
	if file.Kind != tree.File || seen[name] || len(seen) > maxIncludes*maxIncludes {
		return
	}
	seen[name] = true
	text := w.text(file)
	if scrubbed := scrubConfig(text); scrubbed != text {
		d.Set(name, w.Rewritten(file, scrubbed))
	}
	settings, _ := parseConfig(text)
	for _, s := range settings {
		if s.key != "path" || s.section != "include" && s.section != "includeif" {
			continue
		}
		included := path.Join(path.Dir(name), s.value)
		if _, inside, ok := strings.Cut(s.value, "/.git/"); ok {
			included = inside
		}
		w.scrubConfigFile(d, included, seen)
	}
}

// scrubLog cleans reflogs, which quote the URLs that commands were given.
func (w *sanitizeRun) scrubLog(e tree.Entry, depth int) tree.Entry {
	if _, clean := w.clean[e.Hash]; clean || e.Kind == tree.Link {
		return e
	}
	if e.Kind == tree.File && e.Size > maxStored || depth >= tree.MaxDepth {
		return tree.Entry{}
	}
	d := w.Edit(e)
	for _, child := range w.List(e) {
		d.Change(child.Name, child, w.scrubLog(child, depth+1))
	}
	result, text := d.Done(), w.text(e)
	if scrubbed := scrubURLs(text); scrubbed != text {
		result = w.Rewritten(e, scrubbed)
	}
	if result == e {
		w.clean[e.Hash] = struct{}{}
	}
	return result
}

// Checkouts lists the folders below the top of a state that have a .git, an outer one before those within it.
func (v *Sanitizer) Checkouts(ctx context.Context, batch merge.Batch, state tree.Hash) (dirs []string, _ error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.gits == nil {
		v.gits, v.clean = map[tree.Hash][]string{}, map[tree.Hash]struct{}{}
	}
	w := &sanitizeRun{Sanitizer: v, writer: newWriter(ctx, batch)}
	for _, path := range w.findGitDirs(treeedit.Folder(state), 0) {
		if dir, _ := tree.Split(path); dir != "" {
			dirs = append(dirs, dir)
		}
	}
	if w.Err != nil {
		v.gits = nil // After a failure the reader returns zero values, so the cache may be wrong.
	}
	return dirs, w.Err
}

// scrubURLs removes the credentials from every URL in text. Over HTTP a user name alone is often a
// token, and so is a query; other schemes need their user name.
func scrubURLs(text string) string {
	var out strings.Builder
	for {
		before, after, found := strings.Cut(text, "://")
		out.WriteString(before)
		if !found {
			return out.String()
		}
		scheme := strings.ToLower(before[max(0, len(before)-len("https")):])
		overHTTP := scheme == "https" || strings.HasSuffix(scheme, "http")
		authority := after[:endOf(after, "/ \t\r\n")]
		out.WriteString("://")
		if at := strings.LastIndexByte(authority, '@'); at >= 0 {
			user, _, _ := strings.Cut(authority[:at], ":")
			if !overHTTP {
				out.WriteString(user + "@")
			}
			after = after[at+1:]
		}
		end := endOf(after, "? \t\r\n\"'")
		// Stop before any URL that follows with no space between.
		if next := strings.Index(after[:end], "://"); next >= 0 {
			end = max(0, next-len("https"))
		}
		out.WriteString(after[:end])
		if text = after[end:]; overHTTP && strings.HasPrefix(text, "?") {
			text = text[endOf(text, " \t\r\n\"'"):]
		}
	}
}

func endOf(text, stops string) int {
	if i := strings.IndexAny(text, stops); i >= 0 {
		return i
	}
	return len(text)
}

func containsAny(text string, words ...string) bool {
	text = strings.ToLower(text)
	return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(text, word) })
}

// credentialPattern matches a credential that is spelt out, as its last group. The mere word must not count, since
// looking for secrets is what many hooks and filters are for.
var credentialPattern = sync.OnceValue(func() *regexp.Regexp {
	const (
		name  = `(?i:token|passw(?:or)?d|passphrase|secret|(?:api|access|secret|private)[_-]?key|[_-]pass|[_-]pat)`
		value = `([\w+/@!%~-][\w+/=@!%~.:-]{3,})(?:["'\s;&|,)]|$)`
	)
	return regexp.MustCompile(strings.Join([]string{
		name + `=["']?` + value,
		name + `["']?\s*[:=]\s*["']` + value,
		`\s--?[\w-]*` + name + `\s+["']?` + value,
		`(?:\s--key[= ]|\bpass:|\bopenssl\s.*\s-[kK]\s+|\bcurl\s.*(?:-u|--user)\s+|(?i:\bbearer\s+|authorization:\s*(?:basic|token)\s+|-(?:token|key):\s*))["']?` + value,
		`://[^\s/:@]+:([^\s/@$]+)@`,
		`\b((?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|[sr]k_live_|npm_|AKIA|AIza)[\w-]{16,})`,
		`(hooks\.slack\.com/services/\w+/|PRIVATE KEY-----\s+[\w+/]{16})`,
	}, "|"))
})

// holdsCredential reports whether a command or a script seems to.
func holdsCredential(code string) bool {
	return slices.ContainsFunc(credentialPattern().FindAllStringSubmatch(code, -1), func(groups []string) bool {
		value := strings.ToLower(strings.Join(groups[1:], ""))
		isPlaceholder := slices.Contains([]string{"true", "false", "none", "null"}, value) || containsAny(value, "redacted", "removed", "xxxx")
		return !isPlaceholder && !strings.HasPrefix(value, "/") && !strings.HasPrefix(value, "~/") && !strings.HasPrefix(value, "--")
	})
}

// isSecret reports whether a setting holds a credential or leads to one.
func (s setting) isSecret() bool {
	switch s.key {
	case "extraheader", "cookiefile", "sslkey", "sslcert", "proxysslkey", "proxysslcert", "proxy", "key", "auth", "pat":
		return true
	}
	if s.isCommand() {
		return holdsCredential(s.value)
	}
	if s.section == "alias" {
		return containsAny(s.value, "token", "password", "secret", "bearer ", "authorization", "apikey", "api_key", "api-key",
			"ghp_", "github_pat_", "glpat-", "curl -u", "--user ")
	}
	return s.section == "credential" || strings.HasSuffix(s.key, "pass") ||
		containsAny(s.key, "token", "password", "passwd", "secret", "apikey", "api-key")
}

// needsHost reports whether a repository's setting would override the sandbox's home with something that
// works only on the host.
func (s setting) needsHost() bool {
	return (s.key == "gpgsign" || s.key == "forcesignannotated") && s.value != "false" ||
		s.is("core", "excludesfile") && (strings.HasPrefix(s.value, "/") || strings.HasPrefix(s.value, "~"))
}

// scrubbed returns the settings that a sandbox may have.
func (c config) scrubbed() config {
	var kept config
	for _, s := range c {
		if !s.isSecret() && !s.needsHost() {
			s.subsection, s.value = scrubURLs(s.subsection), scrubURLs(s.value)
			kept = append(kept, s)
		}
	}
	return kept
}

// scrubConfig returns a configuration file as it is, unless something must go. Then comments go too,
// since a credential may have been commented out.
func scrubConfig(text string) string {
	c, whole := parseConfig(text)
	// The LFS filter is set in the sandbox's home, where it can suit an image without git-lfs.
	kept := slices.DeleteFunc(c.scrubbed(), setting.isLFS)
	if whole && slices.Equal(c, kept) && scrubURLs(text) == text && !containsAny(text, "extraheader") {
		return text
	}
	return string(kept.encode())
}
