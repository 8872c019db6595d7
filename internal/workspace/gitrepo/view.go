package gitrepo

import (
	"context"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
)

const (
	// maxRemembered bounds each of a Viewer's caches, in entries of under 100 bytes.
	maxRemembered = 1 << 17
	// maxIncludes is how deeply git lets configuration files include each other.
	maxIncludes = 10
)

// A Scan stores a folder of the host in the batch of the same call, and returns its state.
type Scan = func(ctx context.Context, hostDir string) (tree.Hash, error)

// A Viewer turns the project's files into what a sandbox should get. It remembers what needed no change,
// so that a repeated view costs what differs. It is safe for parallel use.
type Viewer struct {
	project string

	mu       sync.Mutex
	gits     map[tree.Hash][]string // for a folder, the paths of the .git entries beneath it
	clean    map[tree.Hash]struct{} // logs, and folders of them, that hold no credential
	warnings []string
}

// NewViewer returns a viewer for the project at that path on the host.
func NewViewer(project string) *Viewer { return &Viewer{project: resolved(project)} }

// View returns the state root with every repository in it made fit for a sandbox. Credentials and stale
// locks are gone. A worktree or submodule whose repository lies outside the project has a private copy
// as its .git, provided that the repository knows it, and borrowed objects are copied in.
func (v *Viewer) View(ctx context.Context, batch merge.Batch, root tree.Hash, scan Scan) (tree.Hash, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.gits == nil || len(v.gits) > maxRemembered || len(v.clean) > maxRemembered {
		v.gits, v.clean = map[tree.Hash][]string{}, map[tree.Hash]struct{}{}
	}
	v.warnings = nil
	w := &view{Viewer: v, writer: newWriter(ctx, batch), scan: scan}
	w.root = w.edit(folder(root))
	for _, at := range w.find(folder(root), 0) {
		if e := w.at(folder(root), at); e.Kind == tree.Dir {
			w.root.change(at, e, w.repository(e, filepath.Join(v.project, at)))
		} else if e.Kind == tree.File && e.Size <= maxConfig {
			w.pointer(at, e)
		}
	}
	result := w.root.done()
	if w.err != nil {
		// What was learnt after the failure rests on empty answers.
		v.gits = nil
		return tree.Hash{}, fmt.Errorf("prepare the project's git folders: %w", w.err)
	}
	return result.Hash, nil
}

// Warnings says where git will not work in the latest view, and why.
func (v *Viewer) Warnings() []string {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.Clone(v.warnings)
}

// A view is one call of [Viewer.View].
type view struct {
	*Viewer
	*writer
	scan   Scan
	root   *draft
	grafts []graft
}

// find returns the paths of the .git entries beneath dir, an outer one before those within its folder.
func (w *view) find(dir tree.Entry, depth int) []string {
	found, known := w.gits[dir.Hash]
	if known || depth >= tree.MaxDepth {
		return found
	}
	listing := w.list(dir)
	if listing.Find(".git").Exists() {
		found = append(found, ".git")
	}
	for _, e := range listing {
		if e.Kind == tree.Dir && e.Name != ".git" {
			for _, inner := range w.find(e, depth+1) {
				found = append(found, e.Name+"/"+inner)
			}
		}
	}
	w.gits[dir.Hash] = found
	return found
}

// repository returns a git folder as a sandbox gets it. Host is where its objects folder really is.
func (w *view) repository(dir tree.Entry, host string) tree.Entry {
	d := w.edit(dir)
	for _, e := range w.list(dir) {
		switch {
		// A lock that the user's git held during the scan would never be released in the copy.
		case e.IsLeaf() && (strings.HasSuffix(e.Name, ".lock") || e.Name == "gc.pid" || containsAny(e.Name, "credentials")):
			d.set(e.Name, tree.Entry{})
		case e.Name == "config" || strings.HasPrefix(e.Name, "config."):
			w.scrubConfigFile(d, e.Name, map[string]bool{})
		case e.Name == "FETCH_HEAD" || e.Name == "logs":
			d.change(e.Name, e, w.scrubLog(e, 0))
		case e.Name == "objects":
			d.change(e.Name, e, w.withBorrowed(e, filepath.Join(host, e.Name), 0))
		case e.Name == "modules" || e.Name == "worktrees":
			d.change(e.Name, e, w.repositories(e, filepath.Join(host, e.Name)))
		}
	}
	return d.done()
}

func (w *view) repositories(dir tree.Entry, host string) tree.Entry {
	d := w.edit(dir)
	for _, e := range w.list(dir) {
		if inner := filepath.Join(host, e.Name); w.isGitDir(e) || w.at(e, "config").Kind == tree.File {
			d.change(e.Name, e, w.repository(e, inner))
		} else if e.Kind == tree.Dir {
			d.change(e.Name, e, w.repositories(e, inner))
		}
	}
	return d.done()
}

// scrubConfigFile cleans a configuration file, and those in the same git folder that it includes.
func (w *view) scrubConfigFile(d *draft, name string, seen map[string]bool) {
	file := w.at(d.dir, name)
	if file.Kind != tree.File || seen[name] || len(seen) > maxIncludes*maxIncludes {
		return
	}
	seen[name] = true
	text := w.text(file)
	if scrubbed := scrubConfig(text); scrubbed != text {
		d.set(name, w.rewritten(file, scrubbed))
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
func (w *view) scrubLog(e tree.Entry, depth int) tree.Entry {
	if _, clean := w.clean[e.Hash]; clean || e.Kind == tree.Link {
		return e
	}
	if e.Kind == tree.File && e.Size > maxStored || depth >= tree.MaxDepth {
		return tree.Entry{}
	}
	d := w.edit(e)
	for _, child := range w.list(e) {
		d.change(child.Name, child, w.scrubLog(child, depth+1))
	}
	result, text := d.done(), w.text(e)
	if scrubbed := scrubURLs(text); scrubbed != text {
		result = w.rewritten(e, scrubbed)
	}
	if result == e {
		w.clean[e.Hash] = struct{}{}
	}
	return result
}
