package gitrepo

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"sandbox-mcp/internal/files/gitindex"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/workspace/treeedit"
)

const (
	// maxBorrowDepth is how far git follows one object store to the next.
	maxBorrowDepth = 5
	maxLenders     = 16
	alternatesFile = "info/alternates"
)

// An externalGitDir is a git folder that lies outside the project, and the path of its copy in the sanitized state.
type externalGitDir struct{ host, at string }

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
	return resolved(pathIn(dir, text))
}

// gitFile handles a .git that is a file, as in a linked worktree or a submodule. If it points outside the project, to a
// repository that confirms the link, a private copy of that repository takes its place.
func (w *sanitizeRun) gitFile(at string, file tree.Entry) {
	text, ok := strings.CutPrefix(w.text(file), "gitdir: ")
	checkout := filepath.Dir(filepath.Join(w.project, at))
	gitDir := pointsTo(checkout, text)
	if _, inside := beneath(w.project, gitDir); !ok || gitDir == "" || inside {
		return
	}
	for _, g := range w.externals {
		if rel, ok := beneath(g.host+"/modules", gitDir); ok {
			w.repoint(at, file, g.at+"/modules/"+rel)
			return
		}
	}
	var private tree.Entry
	if common, ok := worktreeOf(gitDir, checkout); ok {
		private = w.privateWorktree(common, gitDir)
	} else if isGitDirOf(gitDir, checkout) {
		private = w.repository(w.scanned(gitDir), gitDir)
	} else {
		w.warn("%s points to %s, which does not list this folder as its worktree, so git does not work there "+
			"in the sandbox; if it is one, run `git worktree repair` in it, or for --separate-git-dir `git config core.worktree \"$PWD\"`", at, gitDir)
	}
	if private.Exists() {
		private.MTime = file.MTime
		w.root.Set(at, w.withWorktree(private, ""))
		w.externals = append(w.externals, externalGitDir{gitDir, at})
	}
}

func (w *sanitizeRun) warn(format string, args ...any) {
	w.warnings = append(w.warnings, fmt.Sprintf(format, args...))
}

// worktreeOf returns the main git folder, if gitDir is one of its linked worktrees and belongs to checkout. Anyone can
// write a .git file that points at a repository, but only the repository's owner can make it point back. If the
// checkout has been moved, the index is the proof instead.
func worktreeOf(gitDir, checkout string) (common string, ok bool) {
	common = pointsTo(gitDir, readHostFile(gitDir+"/commondir"))
	if common == "" || filepath.Dir(gitDir) != filepath.Join(common, "worktrees") {
		return "", false
	}
	listed := pointsTo(gitDir, readHostFile(gitDir+"/gitdir"))
	_, err := os.Lstat(listed)
	return common, listed == filepath.Join(checkout, ".git") || errors.Is(err, fs.ErrNotExist) && indexDescribes(gitDir, checkout)
}

// isGitDirOf reports whether a git folder belongs to checkout. That of a submodule names its working tree. One that was
// made with --separate-git-dir records no such link, so there the index is the proof.
func isGitDirOf(gitDir, checkout string) bool {
	shared, _ := parseConfig(readHostFile(gitDir + "/config"))
	own, _ := parseConfig(readHostFile(gitDir + "/config.worktree"))
	if pointsTo(gitDir, cmp.Or(own.core("worktree"), shared.core("worktree"))) == checkout {
		return true
	}
	return filepath.Base(gitDir) != ".git" && shared.core("bare") == "false" && shared.core("worktree") == "" && indexDescribes(gitDir, checkout)
}

// scanned stores a folder of the host, and returns its entry.
func (w *sanitizeRun) scanned(hostDir string) tree.Entry {
	if w.Err != nil {
		return tree.Entry{}
	}
	hash, err := w.scan(w.Ctx, hostDir)
	w.Fail(err)
	return w.WithContent(tree.Entry{}, hash)
}

// privateWorktree builds an ordinary git folder from a linked worktree's own folder and the parts of the main one that
// it shares.
func (w *sanitizeRun) privateWorktree(common, gitDir string) tree.Entry {
	main := w.scanned(common)
	shared := w.EditState(tree.Empty)
	for _, name := range []string{
		"objects", "refs", "packed-refs", "logs/refs", "config", "hooks", "info", "shallow", "lfs", "rr-cache", "description",
	} {
		shared.Set(name, w.At(main, name))
	}
	for _, mainOnly := range []string{"refs/bisect", "refs/worktree", "refs/rewritten", "info/sparse-checkout"} {
		shared.Set(mainOnly, tree.Entry{})
	}
	d := w.Edit(w.repository(shared.Done(), common))
	own := w.repository(w.At(main, "worktrees/"+filepath.Base(gitDir)), gitDir)
	w.Diff(tree.Entry{}, own, func(delta tree.Delta) bool {
		switch delta.Path {
		case "commondir", "gitdir", "locked":
		case "refs", "logs", "logs/refs", "info":
			return true
		default:
			d.Set(delta.Path, delta.New)
		}
		return false
	})
	if w.At(main, "reftable").Exists() {
		return w.withRefsAsFiles(d.Done(), gitDir)
	}
	return d.Done()
}

// repoint links a submodule's checkout and its git folder to each other again, after the outer repository was copied in
// from outside the project.
func (w *sanitizeRun) repoint(at string, file tree.Entry, gitDir string) {
	repository := w.At(w.root.Done(), gitDir)
	if !w.isGitDir(repository) {
		return
	}
	checkout, _ := tree.Split(at)
	up := func(dir string) string { return strings.Repeat("../", strings.Count(dir, "/")+1) }
	w.root.Set(at, w.Rewritten(file, "gitdir: "+up(checkout)+gitDir+"\n"))
	w.root.Set(gitDir, w.withWorktree(repository, up(gitDir)+checkout))
}

// withWorktree sets core.worktree in a git folder. With "" it removes the setting, so the working tree is the folder
// above.
func (w *sanitizeRun) withWorktree(dir tree.Entry, worktree string) tree.Entry {
	d := w.Edit(dir)
	for _, name := range []string{"config", "config.worktree"} {
		file := w.At(dir, name)
		if file.Kind != tree.File {
			continue
		}
		settings, _ := parseConfig(w.text(file))
		settings = append(settings.without("core", "worktree").without("core", "bare"), newSetting("core.bare", "false"))
		if worktree != "" {
			settings = append(settings, newSetting("core.worktree", worktree))
		}
		d.Set(name, w.Rewritten(file, string(settings.encode())))
	}
	return d.Done()
}

// withBorrowed returns a folder of objects together with those that it borrows through git's alternates, so that it
// needs nothing else on the host.
func (w *sanitizeRun) withBorrowed(store tree.Entry, host string, depth int) tree.Entry {
	list := w.At(store, alternatesFile)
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
	d := w.Edit(store)
	d.Set(alternatesFile, tree.Entry{})
	// A chain of commit graphs can start in the lender's store.
	d.Set("info/commit-graphs", tree.Entry{})
	return d.Done()
}

const (
	// indexSample is about how many entries of an index are compared with a folder.
	indexSample = 200
	// inodeOffset is where [gitindex.Entry.Stat] has the inode.
	inodeOffset = 20
)

// indexDescribes reports whether most entries of a repository's index have the inode numbers of the files in checkout.
// That is so only if git has really worked there, and cannot be faked by planting a .git file.
func indexDescribes(gitDir, checkout string) bool {
	if info, err := os.Stat(gitDir + "/index"); err != nil || !info.Mode().IsRegular() || info.Size() > maxStored {
		return false
	}
	data, _ := os.ReadFile(gitDir + "/index") // What cannot be read has no entries.
	entries := gitindex.Entries(data)
	votes := 0
	for i := 0; i < len(entries); i += len(entries)/indexSample + 1 {
		path := filepath.Join(checkout, entries[i].Name)
		var st syscall.Stat_t
		// A link on the way could lead to the repository's real files.
		if syscall.Lstat(path, &st) == nil && uint32(st.Ino) == binary.BigEndian.Uint32(entries[i].Stat[inodeOffset:]) &&
			resolved(filepath.Dir(path)) == filepath.Dir(path) {
			votes++
		} else {
			votes--
		}
	}
	return votes > 0
}

// withRefsAsFiles writes the refs of a linked worktree of a reftable repository into its private git folder, as
// ordinary files. The worktree's tables and the shared ones cannot be joined, so the host's git lists the refs. Of the
// reflogs, only the stash is kept.
func (w *sanitizeRun) withRefsAsFiles(private tree.Entry, gitDir string) tree.Entry {
	g := inProject(gitDir).with("GIT_DIR=" + gitDir)
	listing, err := g.run(w.Ctx, "for-each-ref", "--format=%(objectname) %(refname) %(symref)")
	var head, stashes string
	if err == nil {
		head, err = g.run(w.Ctx, "symbolic-ref", "--quiet", "HEAD")
		head = symbolic + head
		if refused(err) {
			head, err = g.run(w.Ctx, "rev-parse", "--verify", "HEAD")
		}
	}
	if err == nil && strings.Contains(listing, " refs/stash ") {
		stashes, err = g.run(w.Ctx, "log", "--walk-reflogs", "--no-show-signature", "--date=raw", "--format=%H %gn <%ge> %cd%x09%gs", "refs/stash", "--")
	}
	if err != nil {
		w.Fail(w.Ctx.Err())
		w.warn("%s keeps its refs as a reftable, which the host's git could not read (%v), so git does not work in the sandbox of "+
			"this worktree; install git 2.45 or later", gitDir, err)
		return tree.Entry{}
	}

	d := w.Edit(private)
	write := func(name, content string) {
		d.Set(name, w.Rewritten(tree.Entry{MTime: w.At(private, "HEAD").MTime}, content))
	}
	d.Set("reftable", tree.Entry{})
	d.Set("refs", treeedit.Folder(tree.Empty))
	write("HEAD", head+"\n")
	var packed, log strings.Builder
	for line := range strings.Lines(listing) {
		if fields := strings.Fields(line); len(fields) == 2 {
			fmt.Fprintln(&packed, fields[0], fields[1])
		} else if len(fields) == 3 && isRefName(fields[1]) {
			write(fields[1], symbolic+fields[2]+"\n")
		}
	}
	write("packed-refs", packed.String())
	if stashes != "" {
		previous := strings.Repeat("0", strings.IndexByte(stashes, ' '))
		for _, line := range slices.Backward(strings.Split(stashes, "\n")) {
			fmt.Fprintln(&log, previous, scrubURLs(line))
			previous, _, _ = strings.Cut(line, " ")
		}
		write("logs/refs/stash", log.String())
	}
	settings, _ := parseConfig(w.text(w.At(private, "config")))
	write("config", string(settings.without("extensions", "refstorage").encode()))
	return d.Done()
}
