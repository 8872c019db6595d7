package gitrepo

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"sandbox-mcp/internal/files/tree"
)

const (
	// maxBorrowDepth is how far git follows one object store to the next.
	maxBorrowDepth = 5
	maxLenders     = 16
	alternatesFile = "info/alternates"
)

// A graft is a git folder from outside the project, and the path of its private copy.
type graft struct{ host, at string }

// beneath returns path relative to dir, if it lies there.
func beneath(dir, path string) (string, bool) {
	rel, err := filepath.Rel(dir, path)
	return rel, err == nil && filepath.IsLocal(rel)
}

// pointsTo resolves the one line of a pointer file.
func pointsTo(dir, text string) string {
	if text = strings.TrimRight(text, "\r\n"); text == "" {
		return ""
	}
	return resolved(from(dir, text))
}

// pointer handles a .git that is a file.
func (w *view) pointer(at string, file tree.Entry) {
	text, ok := strings.CutPrefix(w.text(file), "gitdir: ")
	checkout := filepath.Dir(filepath.Join(w.project, at))
	gitDir := pointsTo(checkout, text)
	if _, inside := beneath(w.project, gitDir); !ok || gitDir == "" || inside {
		return
	}
	for _, g := range w.grafts {
		if rel, ok := beneath(g.host+"/modules", gitDir); ok {
			w.repoint(at, file, g.at+"/modules/"+rel)
			return
		}
	}
	var private tree.Entry
	if common, ok := worktreeOf(gitDir, checkout); ok {
		private = w.privateWorktree(common, gitDir)
	} else if listedAsSubmodule(gitDir, checkout) || isSeparate(gitDir, checkout) {
		private = w.repository(w.scanned(gitDir), gitDir)
	} else {
		w.warn("%s points to %s, which does not list this folder as its worktree, so git does not work there "+
			"in the sandbox; if it is one, run `git worktree repair` in it, or for --separate-git-dir `git config core.worktree \"$PWD\"`", at, gitDir)
	}
	if private.Exists() {
		private.MTime = file.MTime
		w.root.set(at, w.withWorktree(private, ""))
		w.grafts = append(w.grafts, graft{gitDir, at})
	}
}

func (w *view) warn(format string, args ...any) {
	w.warnings = append(w.warnings, fmt.Sprintf(format, args...))
}

// worktreeOf returns the main git folder, if gitDir is one of its worktrees and names checkout, or was moved there.
// Anyone can write a .git file, but only the repository's owner can write the way back.
func worktreeOf(gitDir, checkout string) (common string, ok bool) {
	common = pointsTo(gitDir, readHostFile(gitDir+"/commondir"))
	if common == "" || filepath.Dir(gitDir) != filepath.Join(common, "worktrees") {
		return "", false
	}
	listed := pointsTo(gitDir, readHostFile(gitDir+"/gitdir"))
	_, err := os.Lstat(listed)
	return common, listed == filepath.Join(checkout, ".git") || errors.Is(err, fs.ErrNotExist) && indexes(gitDir, checkout)
}

func listedAsSubmodule(gitDir, checkout string) bool {
	shared, _ := parseConfig(readHostFile(gitDir + "/config"))
	own, _ := parseConfig(readHostFile(gitDir + "/config.worktree"))
	return pointsTo(gitDir, cmp.Or(own.core("worktree"), shared.core("worktree"))) == checkout
}

func (w *view) scanned(hostDir string) tree.Entry {
	if w.err != nil {
		return tree.Entry{}
	}
	hash, err := w.scan(w.ctx, hostDir)
	w.fail(err)
	return w.withContent(tree.Entry{}, hash)
}

// privateWorktree makes an ordinary git folder from a worktree's own and the parts that it shares.
func (w *view) privateWorktree(common, gitDir string) tree.Entry {
	main := w.scanned(common)
	shared := w.edit(folder(tree.Empty))
	for _, name := range []string{
		"objects", "refs", "packed-refs", "logs/refs", "config", "hooks", "info", "shallow", "lfs", "rr-cache", "description",
	} {
		shared.set(name, w.at(main, name))
	}
	for _, mainOnly := range []string{"refs/bisect", "refs/worktree", "refs/rewritten", "info/sparse-checkout"} {
		shared.set(mainOnly, tree.Entry{})
	}
	d := w.edit(w.repository(shared.done(), common))
	own := w.repository(w.at(main, "worktrees/"+filepath.Base(gitDir)), gitDir)
	w.diff(tree.Entry{}, own, func(delta tree.Delta) bool {
		switch delta.Path {
		case "commondir", "gitdir", "locked":
		case "refs", "logs", "logs/refs", "info":
			return true
		default:
			d.set(delta.Path, delta.New)
		}
		return false
	})
	if w.at(main, "reftable").Exists() {
		return w.withRefsAsFiles(d.done(), gitDir)
	}
	return d.done()
}

// repoint joins a submodule's folder to its repository, which has moved with a graft.
func (w *view) repoint(at string, file tree.Entry, gitDir string) {
	repository := w.at(w.root.done(), gitDir)
	if !w.isGitDir(repository) {
		return
	}
	checkout, _ := tree.Split(at)
	up := func(dir string) string { return strings.Repeat("../", strings.Count(dir, "/")+1) }
	w.root.set(at, w.rewritten(file, "gitdir: "+up(checkout)+gitDir+"\n"))
	w.root.set(gitDir, w.withWorktree(repository, up(gitDir)+checkout))
}

// withWorktree says where a git folder's files are. With "" they are in the folder above it.
func (w *view) withWorktree(dir tree.Entry, worktree string) tree.Entry {
	d := w.edit(dir)
	for _, name := range []string{"config", "config.worktree"} {
		file := w.at(dir, name)
		if file.Kind != tree.File {
			continue
		}
		settings, _ := parseConfig(w.text(file))
		settings = append(settings.without("core", "worktree").without("core", "bare"), named("core.bare", "false"))
		if worktree != "" {
			settings = append(settings, named("core.worktree", worktree))
		}
		d.set(name, w.rewritten(file, string(settings.encode())))
	}
	return d.done()
}

// withBorrowed returns an object store with the objects that it borrows from others on the host.
func (w *view) withBorrowed(store tree.Entry, host string, depth int) tree.Entry {
	list := w.at(store, alternatesFile)
	if list.Kind != tree.File || depth > maxBorrowDepth {
		return store
	}
	lines := strings.SplitN(w.text(list), "\n", maxLenders+1)
	for _, line := range lines[:min(len(lines), maxLenders)] {
		lender := pointsTo(host, line)
		if lender == "" || line[0] == '#' {
			continue
		}
		if filepath.Base(lender) != "objects" || readHostFile(filepath.Dir(lender)+"/HEAD") == "" {
			w.warn("%s borrows from %s, which is not a repository's objects folder and was left out", host, lender)
			continue
		}
		store = w.withObjects(store, w.withBorrowed(w.scanned(lender), lender, depth+1))
	}
	d := w.edit(store)
	d.set(alternatesFile, tree.Entry{})
	// A chain of commit graphs can start in the lender's store.
	d.set("info/commit-graphs", tree.Entry{})
	return d.done()
}
