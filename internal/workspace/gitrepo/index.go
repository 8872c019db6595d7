package gitrepo

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
)

// An IndexChange is one path's entry in git's index before and after a move: a mode and an object, or "".
// Its JSON form is part of the state format.
type IndexChange struct {
	Path []byte `json:"path"`
	Old  string `json:"old,omitempty"`
	New  string `json:"new,omitempty"`
}

// A stagedFile is an entry of an index.
type stagedFile struct {
	entry string // as in an [IndexChange]
	tag   byte   // as git ls-files -v prints it
}

// unmerged is the tag of an entry with a conflict.
const unmerged = 'M'

func listStaged(ctx context.Context, g git) (map[string]stagedFile, error) {
	out, err := g.run(ctx, "ls-files", "--stage", "-v", "-z")
	staged := map[string]stagedFile{}
	for record := range strings.SplitSeq(out, "\x00") {
		about, path, _ := strings.Cut(record, "\t")
		if fields := strings.Fields(about); len(fields) == 4 {
			staged[path] = stagedFile{fields[1] + " " + fields[2], fields[0][0]}
		}
	}
	return staged, err
}

// indexChanges returns the changes that move the project's index from one commit to another, keeping what the user has
// staged. It also returns the blobs that merging made, and in lost the paths where staged work that is in no file would
// be lost.
func (r *repository) indexChanges(changes []tree.Delta) (all []IndexChange, blobs, lost []string) {
	if r.Err != nil {
		return nil, nil, nil
	}
	staged, err := listStaged(r.Ctx, r.store.git)
	r.Fail(err)
	spelled := func(e tree.Entry) string {
		if !e.Exists() {
			return ""
		}
		mode, name := r.store.modeAndName(e)
		return mode + " " + name
	}
	for _, d := range changes {
		change := IndexChange{Path: []byte(d.Path), Old: staged[d.Path].entry, New: spelled(d.New)}
		if change.Old != spelled(d.Old) && change.Old != change.New && r.Err == nil {
			ours := r.stagedEntry(change.Old)
			merged, clean, err := merge.Entries(r.Ctx, r.store, d.Old, d.New, ours, merge.KeepSource)
			r.Fail(err)
			if !clean && !r.inWorkingTree(d.Path, d.Old, ours) {
				lost = append(lost, d.Path)
			}
			if merged.Kind == tree.File {
				blobs = append(blobs, r.store.name(merged.Hash))
			}
			change.New = spelled(merged)
		}
		if staged[d.Path].tag == unmerged {
			lost = append(lost, d.Path)
		}
		if change.Old != change.New {
			all = append(all, change)
		}
	}
	return all, blobs, lost
}

// inWorkingTree reports whether the project's file has all the changes that are staged for it.
func (r *repository) inWorkingTree(path string, committed, staged tree.Entry) bool {
	file := r.file(r.project.state, path)
	if !staged.Exists() || r.isCheckoutOf(r.project, path, file, staged) {
		return true
	}
	merged, clean := r.Merge(r.asFile(path, committed, r.project), r.asFile(path, staged, r.project), file, merge.KeepTarget)
	return clean && merged.Same(file)
}

func (r *repository) stagedEntry(spelled string) tree.Entry {
	mode, name, exists := strings.Cut(spelled, " ")
	if !exists {
		return tree.Entry{}
	}
	headers, err := r.store.headers(r.Ctx, []string{name})
	r.Fail(err)
	if err != nil {
		return tree.Entry{}
	}
	e, err := r.store.entry(r.Ctx, mode, name, headers[0].size)
	r.Fail(err)
	return e
}

// changeIndex makes each change whose entry is still as expected. Entries keep their flags.
func changeIndex(ctx context.Context, g git, changes []IndexChange) error {
	if len(changes) == 0 {
		return nil
	}
	staged, err := listStaged(ctx, g)
	if err != nil {
		return err
	}
	var removals, entries []byte
	flagged := map[string][]IndexChange{}
	for _, c := range changes {
		now := staged[string(c.Path)]
		switch _, name, _ := strings.Cut(c.Old, " "); {
		case now.entry != c.Old:
		case c.New == "":
			removals = fmt.Appendf(removals, "0 %s\t%s\x00", name, c.Path)
		case now.tag == 'S' || now.tag >= 'a':
			flagged[string(now.tag)] = append(flagged[string(now.tag)], c)
		default:
			entries = fmt.Appendf(entries, "%s\t%s\x00", c.New, c.Path)
		}
	}
	update := func(input []byte, args ...string) {
		if err == nil && len(input) > 0 {
			err = g.feedWhole(ctx, input, append([]string{"update-index", "-z"}, args...)...)
		}
	}
	update(append(removals, entries...), "--index-info")
	// A replaced entry loses its flags. They are set again in the same command, because a kill between two commands
	// would leave hidden files looking deleted.
	const fitsInArguments = 100
	for tag, all := range flagged {
		for some := range slices.Chunk(all, fitsInArguments) {
			var args []string
			var paths []byte
			for _, c := range some {
				args = append(args, "--cacheinfo", strings.Replace(c.New, " ", ",", 1)+","+string(c.Path))
				paths = append(append(paths, c.Path...), 0)
			}
			flag := "--assume-unchanged"
			if tag == "S" || tag == "s" {
				flag = "--skip-worktree"
			}
			update(paths, append(args, flag, "--stdin")...)
			if tag == "s" { // It has both, and git sets one at a time.
				update(paths, "--assume-unchanged", "--stdin")
			}
		}
	}
	return err
}

// feedWhole gives git its input in a file. If this process were killed, a pipe would end early, and git would take half
// a path for a whole one.
func (g git) feedWhole(ctx context.Context, input []byte, args ...string) error {
	file, err := os.CreateTemp("", "sandbox-mcp-input-")
	if err != nil {
		return err
	}
	defer file.Close()
	if err := os.Remove(file.Name()); err != nil {
		return err
	}
	if _, err := file.WriteAt(input, 0); err != nil {
		return err
	}
	_, err = g.feed(ctx, file, args...)
	return err
}

// editIndex lets git edit a temporary copy of a stored index, and stores the result.
func (r *repository) editIndex(index tree.Entry, edit func(git) error) tree.Entry {
	path := filepath.Join(r.store.quarantine, "index")
	defer os.Remove(path)
	if index.Exists() {
		r.export(path, index)
	}
	g := r.store.git.with("GIT_INDEX_FILE=" + path)
	g.flags = []string{"-c", "core.splitIndex=false"}
	if r.Err == nil {
		r.Fail(edit(g))
	}
	data, err := os.ReadFile(path)
	if os.IsNotExist(err) {
		return index
	}
	r.Fail(err)
	return r.Rewritten(index, string(data))
}

// indexAt returns the project's index as it would be on another commit, with what the user has staged or without.
func (r *repository) indexAt(commit string, withStaged bool) tree.Entry {
	index := r.At(r.project.dir, "index")
	if !withStaged {
		return r.editIndex(index, func(g git) error {
			_, err := g.run(r.Ctx, "read-tree", "--reset", "-i", "--no-sparse-checkout", commit)
			return err
		})
	}
	if commit == r.project.head() {
		return index
	}
	changes, blobs, _ := r.indexChanges(r.changes(r.project.head(), commit))
	r.made = append(r.made, blobs...)
	return r.editIndex(index, func(g git) error { return changeIndex(r.Ctx, g, changes) })
}
