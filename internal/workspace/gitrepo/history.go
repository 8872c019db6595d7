package gitrepo

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strconv"
	"strings"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/treeedit"
)

const (
	// historyWindow bounds each list of commits.
	historyWindow = 1000
	maxSubject    = 200

	// The search for a squash compares squashWindow of the sandbox's newest commits with as many of the project's
	// commits that touch the same files. It names at most squashPaths files to git.
	squashWindow = 50
	squashPaths  = 200
	squashMerges = 300 // how many files it may merge by line

	// maxCompared bounds the entries that one operation compares between commits. A few small trees can name any number.
	maxCompared = 500_000
	// maxCached is the size of the largest commit that is kept in memory.
	maxCached = 64 << 10
)

// A Commit is one that an apply brings or drops. Its subject may hold control characters.
type Commit struct {
	ID      string `json:"id"`
	Subject string `json:"subject"`
}

// String names the commit in a few words.
func (c Commit) String() string {
	const shortSubject = 50
	return short(c.ID) + " " + text.Shorten(c.Subject, shortSubject)
}

func short(id string) string {
	const digits = 10
	return text.Head(id, digits)
}

// A commit is a parsed git commit. The id "" stands for the empty state before the first commit.
type commit struct {
	files                       tree.Hash
	parents                     []string
	author, committer, encoding string
	message                     string
}

func (r *repository) commit(id string) commit {
	c, known := r.commits[id]
	if known {
		return c
	}
	c.files = tree.Empty
	if id == "" || r.Err != nil {
		return c
	}
	data, err := r.store.read(r.Ctx, "commit", id)
	r.Fail(err)
	head, message, _ := strings.Cut(string(data), "\n\n")
	c.message = message
	for line := range strings.SplitSeq(head, "\n") {
		switch key, value, _ := strings.Cut(line, " "); {
		case key == "tree" && isObjectName(value):
			c.files = r.store.treeHash(value)
		case key == "parent" && isObjectName(value):
			c.parents = append(c.parents, value)
		case key == "author":
			c.author = value
		case key == "committer":
			c.committer = value
		case key == "encoding":
			c.encoding = value
		}
	}
	if len(data) <= maxCached {
		r.commits[id] = c
	}
	return c
}

func (c commit) parent() string {
	if len(c.parents) == 0 {
		return ""
	}
	return c.parents[0]
}

func (r *repository) describe(ids ...string) []Commit {
	var commits []Commit
	for _, id := range ids {
		subject, _, _ := strings.Cut(strings.TrimSpace(r.commit(id).message), "\n")
		commits = append(commits, Commit{id, strings.ToValidUTF8(text.Head(subject, maxSubject), "")})
	}
	return commits
}

// has reports whether there is such a commit.
func (r *repository) has(id string) bool {
	if !isObjectName(id) || r.Err != nil {
		return false
	}
	headers, err := r.store.headers(r.Ctx, []string{id})
	r.Fail(err)
	return err == nil && headers[0].kind == "commit"
}

// revList lists the commits that tip leads to and the others do not, newest first.
func (r *repository) revList(tip string, others []string, options ...string) []string {
	if tip == "" || slices.Contains(others, tip) {
		return nil
	}
	question := fmt.Sprintf("%s %s %q", tip, slices.Compact(slices.Sorted(slices.Values(others))), options)
	ids, known := r.listed[question]
	if !known {
		ids = strings.Fields(r.feed(revisions([]string{tip}, others), slices.Concat([]string{"rev-list", "--stdin"}, options)...))
		r.listed[question] = ids
	}
	return slices.Clone(ids)
}

// between lists the commits that tip leads to and the others do not, in the order of git log, up to [historyWindow].
func (r *repository) between(tip string, others ...string) []string {
	return r.revList(tip, others, "--topo-order", "-n", strconv.Itoa(historyWindow))
}

// firstParents lists tip and its first parents, as far as the others do not lead to them, oldest first.
func (r *repository) firstParents(tip string, others ...string) []string {
	return r.revList(tip, others, "--first-parent", "--reverse")
}

// mergeBase returns the newest commit that both lead to, or "".
func (r *repository) mergeBase(a, b string) string {
	switch {
	case a == "" || b == "" || r.Err != nil:
		return ""
	case a == b, r.commit(b).parent() == a:
		return a
	case r.commit(a).parent() == b:
		return b
	}
	pair := [2]string{min(a, b), max(a, b)}
	base, known := r.mergeBases[pair]
	if !known {
		var err error
		if base, err = r.store.git.run(r.Ctx, "merge-base", a, b); !saidNo(err) {
			r.Fail(err)
		}
		r.mergeBases[pair] = base
	}
	return base
}

// leadsTo reports whether tip is the commit or has it in its history.
func (r *repository) leadsTo(tip, id string) bool { return id == "" || r.mergeBase(tip, id) == id }

// changes lists the files and links that differ between two commits.
func (r *repository) changes(from, to string) (deltas []tree.Delta) {
	before, after := r.commit(from).files, r.commit(to).files
	if r.Err != nil {
		return nil
	}
	r.Fail(tree.Diff(r.Ctx, r.store, before, after, func(d tree.Delta) error {
		r.compared++
		if r.compared > maxCompared {
			return errs.LimitExceeded.Errorf("the sandbox's commits and the project's differ in more than %d paths; reset the sandbox's branch, or restore", maxCompared)
		}
		if tree.InGit(d.Path) {
			return fs.SkipDir
		}
		if d.Operation() != "" {
			deltas = append(deltas, tree.Delta{Path: d.Path, Old: treeedit.Leaf(d.Old), New: treeedit.Leaf(d.New)})
		}
		return nil
	}))
	return deltas
}

// firstMerged returns the index of the first of tips whose changes since start are in one of the project's new commits
// on heads, or -1. They may have got there by a squash, a rebase or by hand, and may have been changed by later
// commits. A commit that the base has proves nothing, since the sandbox may have picked or merged it itself.
func (r *repository) firstMerged(start string, tips, heads []string) int {
	old := []string{start, r.base.head()}
	for _, ref := range r.base.branches() {
		old = append(old, r.base.refs[ref])
	}
	heads = slices.DeleteFunc(slices.Clone(heads), func(head string) bool { return slices.Contains(old, head) })
	if len(heads) == 0 {
		return -1
	}
	changes := make([][]tree.Delta, len(tips))
	var paths []string
	for i, tip := range tips {
		changes[i] = r.changes(start, tip)
		for _, d := range changes[i] {
			paths = append(paths, d.Path)
		}
	}
	paths = slices.Compact(slices.Sorted(slices.Values(paths)))
	if len(paths) == 0 {
		return -1
	}
	var places []string
	for _, head := range heads {
		options := append([]string{"-n", strconv.Itoa(squashWindow), "--"}, paths[:min(len(paths), squashPaths)]...)
		places = append(places, r.revList(head, old, options...)...)
		if len(paths) > squashPaths && len(r.revList(head, old, "-n", "1")) > 0 {
			places = append(places, head)
		}
	}
	merges := squashMerges
	return slices.IndexFunc(changes, func(changes []tree.Delta) bool {
		return len(changes) > 0 && slices.ContainsFunc(places, func(place string) bool { return r.hasChanges(place, changes, &merges) })
	})
}

// hasChanges reports whether a commit's files have some changes already, so that making them again would change
// nothing. Merges counts down the merges by line that are still allowed. When none is left, only equal files count.
func (r *repository) hasChanges(id string, changes []tree.Delta, merges *int) bool {
	var unequal []tree.Delta
	for _, d := range changes {
		switch e := r.inCommit(id, d.Path); {
		case e.Same(d.Old):
			return false
		case !e.Same(d.New):
			unequal = append(unequal, d)
		}
	}
	return !slices.ContainsFunc(unequal, func(d tree.Delta) bool {
		*merges--
		if *merges < 0 || r.Err != nil {
			return true
		}
		e := r.inCommit(id, d.Path)
		merged, clean, err := merge.Entries(r.Ctx, namesOnly{r.store}, d.Old, d.New, e, merge.KeepTarget)
		r.Fail(err)
		return !clean || !merged.Same(e)
	})
}

// namesOnly is an object store that computes the names of new blobs, and does not write them.
type namesOnly struct{ *objectStore }

func (n namesOnly) PutBytes(_ context.Context, data []byte) (tree.Hash, error) {
	return padded(n.nameFor("blob", data)), nil
}

// A replayed is the result of a replay.
type replayed struct {
	tip       string
	conflicts []string // paths in the project
	marked    bool     // the conflicts are left for the files to show
	emptied   []Commit // the commits that were left out, because all their changes lost a conflict
}

type replayOptions struct {
	onConflict  merge.Resolution
	keepEmptied bool // a commit whose changes all conflict keeps its place and its message
}

// replay makes a line of commits again on top of another commit, as git rebase does. A merge commit keeps its other
// parents. The same input gives the same commit ids, so an approval of a plan stays valid, and the sandbox and the
// project agree on the ids.
func (r *repository) replay(line []string, onto string, options replayOptions) replayed {
	result := replayed{tip: onto}
	for _, id := range line {
		c := r.commit(id)
		if c.parent() == result.tip {
			result.tip = id
			continue
		}
		var merged []string
		if len(c.parents) > 1 {
			merged = slices.DeleteFunc(slices.Clone(c.parents[1:]), func(parent string) bool { return r.leadsTo(onto, parent) })
			if len(merged) == 0 {
				continue
			}
		}
		r.changes(c.parent(), id) // This fails if the commit changes too many paths.
		base, target := r.commit(c.parent()).files, r.commit(result.tip).files
		if r.Err != nil {
			return result
		}
		picked, err := merge.Trees(r.Ctx, r.store, base, c.files, target, merge.Options{OnConflict: options.onConflict, Movable: func(tree.Delta) bool { return true }})
		r.Fail(err)
		for _, path := range picked.Conflicts {
			result.conflicts = append(result.conflicts, tree.Join(r.dir, path))
		}
		result.marked = options.keepEmptied && len(result.conflicts) > 0
		switch {
		case r.Err != nil, options.onConflict == merge.Fail && len(picked.Conflicts) > 0:
			return result
		case picked.Root != r.commit(result.tip).files, len(merged) > 0, c.files == r.commit(c.parent()).files, options.keepEmptied && len(picked.Conflicts) > 0:
			c.files = picked.Root
			result.tip = r.recommit(c, result.tip, merged)
		case len(picked.Conflicts) > 0:
			result.emptied = append(result.emptied, r.describe(id)...)
		}
	}
	return result
}

// recommit writes a commit with other parents, and no signature.
func (r *repository) recommit(c commit, parent string, merged []string) string {
	data := fmt.Appendf(nil, "tree %s\n", r.store.name(c.files))
	for _, id := range append([]string{parent}, merged...) {
		if id != "" {
			data = fmt.Appendf(data, "parent %s\n", id)
		}
	}
	// Git's walks expect no commit to be older than its parent.
	who, when, zone := splitIdentity(c.committer)
	_, earliest, _ := splitIdentity(r.commit(parent).committer)
	data = fmt.Appendf(data, "author %s\ncommitter %s %d %s\n", c.author, who, max(when, earliest), zone)
	if c.encoding != "" {
		data = fmt.Appendf(data, "encoding %s\n", c.encoding)
	}
	id, err := r.store.write("commit", fmt.Appendf(data, "\n%s", c.message))
	r.Fail(err)
	return id
}

func splitIdentity(line string) (who string, when int64, zone string) {
	end := strings.LastIndexByte(line, '>') + 1
	seconds, zone, _ := strings.Cut(strings.TrimSpace(line[end:]), " ")
	when, _ = strconv.ParseInt(seconds, 10, 64)
	return line[:end], when, zone
}

// NameCommits lists the first few commits.
func NameCommits(commits []Commit) string {
	names := make([]string, len(commits))
	for i, commit := range commits {
		names[i] = commit.String()
	}
	return text.Some(names, pathsNamed)
}

// maxAsked bounds the commits that [SharesCommits] asks about, from the refs and again from the reflog.
const maxAsked = 1000

// SharesCommits reports whether the project's repository has any commit that a stored state has had checked out or has
// a ref to. An older backup or a new clone of the same repository does. Known is false if there is no telling, because
// the state has no commits or the project has no readable repository.
func SharesCommits(ctx context.Context, objects tree.Objects, state tree.Hash, project string) (shares, known bool) {
	r := newReader(ctx, objects)
	gitDir := r.Lookup(state, ".git")
	refs := r.refs(gitDir)
	commits := slices.Sorted(maps.Values(refs))
	commits = append(commits[:min(len(commits), maxAsked)], refs.head())
	log := strings.Split(r.text(r.At(gitDir, "logs/HEAD")), "\n")
	for _, line := range log[max(0, len(log)-maxAsked):] {
		if fields := strings.Fields(line); len(fields) > 1 {
			commits = append(commits, fields[1])
		}
	}
	commits = slices.DeleteFunc(commits, func(name string) bool { return !isObjectName(name) })
	if r.Err != nil || len(commits) == 0 {
		return false, false
	}
	found, err := inProject(project).feed(ctx, strings.NewReader(lines(commits)), "cat-file", "--batch-check=%(objecttype)")
	return slices.Contains(strings.Split(found, "\n"), "commit"), err == nil
}
