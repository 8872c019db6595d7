package gitrepo

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/tree"
)

// maxPack bounds the objects that one branch brings, as packed.
const maxPack = 4 << 30

// A BranchRequest says what [ApplyBranch] should do.
type BranchRequest struct {
	Project string
	Branch  string
	Owner   string // names the sandbox; a branch that was made for another is not replaced
	Message string // for the commit of the uncommitted changes
	Guest   Guest
	// Changes are those to take, since the base. Force lists the ignored files among them.
	Changes []tree.Change
	Force   []string
	Since   string                 // the base's [Head]
	Covers  func(path string) bool // whether this apply is about a path; the branch keeps what it has of others
	DryRun  bool
	// Confirm, if set, sees the result before the project changes, and can stop that with an error.
	Confirm func(BranchResult) error
}

// A BranchResult says what a branch holds.
type BranchResult struct {
	Tip     string
	Tree    string        // the tip's files, whose name is the same in a dry run and the real one
	Commits []Commit      // that neither the project's HEAD nor the branch had, newest first
	Changes []tree.Change // since the branch's last tip, or since it left the project's HEAD
	Dropped []Commit      // that only the branch had, and no longer has
	// Missed are the submodules, nested repositories and files with changes that the branch does not carry.
	Missed []string
	// Foreign are the uncommitted files that stay off the branch, as they are the project's too.
	Foreign []string
}

// A Commit is one of the sandbox's. Its subject may hold control characters.
type Commit struct {
	ID      string `json:"id"`
	Subject string `json:"subject"`
}

// ApplyBranch puts a sandbox's commits, and its other changes as one more, on a branch of the project.
// That is a new branch, or one made for the same owner that the user has neither moved nor checked out.
// Nothing else changes on either side. Objects enter the project only after git has checked them.
func ApplyBranch(ctx context.Context, request BranchRequest) (BranchResult, error) {
	b := branch{BranchRequest: request, git: inProject(request.Project), ref: "refs/heads/" + request.Branch}
	result, err := b.apply(ctx)
	if err != nil {
		return BranchResult{}, fmt.Errorf("apply to branch %q: %w", request.Branch, err)
	}
	return result, nil
}

type branch struct {
	BranchRequest
	git     git
	ref     string
	objects string // the project's folder of them
	old     string // the branch's tip, or "" if it is new
	loose   bool   // old is a commit of uncommitted changes, which the next one replaces
}

const stampPrefix = "sandbox-mcp apply "

// stamp is the reflog entry by which a branch is known to be as it was left.
func (b *branch) stamp() string {
	return stampPrefix + tree.Sum([]byte(b.Owner)).String()[:12]
}

func (b *branch) apply(ctx context.Context) (BranchResult, error) {
	if err := b.check(ctx); err != nil {
		return BranchResult{}, err
	}
	quarantine, err := os.MkdirTemp("", "sandbox-mcp-branch-")
	if err != nil {
		return BranchResult{}, err
	}
	defer os.RemoveAll(quarantine)
	g := b.git.with("GIT_OBJECT_DIRECTORY="+quarantine, "GIT_ALTERNATE_OBJECT_DIRECTORIES="+strconv.Quote(b.objects))

	result, err := b.receive(ctx, g)
	if err == nil {
		err = b.describe(ctx, g, &result)
	}
	if err == nil {
		err = b.findLosses(ctx, g, &result)
	}
	if err != nil || b.DryRun {
		return result, err
	}
	if b.Confirm != nil {
		old := b.old
		if err := b.Confirm(result); err != nil {
			return result, err
		}
		// The user may have taken a while to answer, and used git meanwhile.
		if err := b.check(ctx); err != nil {
			return result, err
		}
		b.old = old
	}
	return result, b.publish(ctx, quarantine, result.Tip)
}

func (b *branch) check(ctx context.Context) (err error) {
	if b.objects, err = b.git.run(ctx, "rev-parse", "--git-path", "objects"); refused(err) {
		return errs.InvalidArgument.Errorf("the project is not a git repository that can be used; apply without a branch: %w", err)
	} else if err != nil {
		return err
	}
	b.objects = resolved(from(b.Project, b.objects))
	if _, err := b.git.run(ctx, "check-ref-format", b.ref); err != nil || b.Branch == "HEAD" || b.Branch == "@" || b.Branch[0] == '-' {
		return errs.InvalidArgument.Errorf("git does not take that as a branch's name; use one like agent/work")
	}
	worktrees, err := b.git.run(ctx, "worktree", "list", "--porcelain")
	if err != nil {
		return err
	}
	if slices.Contains(strings.Split(worktrees, "\n"), "branch "+b.ref) {
		return errs.Conflict.Errorf("the user has that branch checked out; choose another name")
	}
	branches, err := b.git.run(ctx, "for-each-ref", "--format=%(objectname) %(refname)", "refs/heads")
	if err != nil {
		return err
	}
	b.old = ""
	for line := range strings.SplitSeq(branches, "\n") {
		if tip, name, ok := strings.Cut(line, " "); name == b.ref {
			b.old = tip
		} else if ok && (tree.Within(name, b.ref) || tree.Within(b.ref, name)) {
			return errs.Conflict.Errorf("git cannot have it beside %s; choose another name", name)
		}
	}
	if b.old == "" {
		return nil
	}
	last, err := b.git.run(ctx, "log", "--walk-reflogs", "--no-show-signature", "-1", "--format=%H %gs", b.ref, "--")
	if err == nil && last != b.old+" "+b.stamp() {
		return errs.Conflict.Errorf("that branch exists, and this sandbox did not make it or the user has moved it; choose another name")
	}
	return err
}

// earlierChanges returns the uncommitted changes that the last apply put on the branch.
func (b *branch) earlierChanges(ctx context.Context) ([]rawChange, error) {
	if b.old == "" {
		return nil, nil
	}
	subject, err := b.git.run(ctx, "log", "--no-show-signature", "-1", "--format=%s", b.old, "--")
	if b.loose = subject == b.Message; err != nil || !b.loose {
		return nil, err
	}
	raw, err := b.git.run(ctx, "diff-tree", "-r", "--root", "--no-commit-id", "--raw", "--no-renames", "-z", b.old, "--")
	return parseRaw(raw), err
}

// receive has the sandbox pack its work, and checks that into the quarantine. It hands the pack to
// index-pack itself, because a fetch from a bundle skips the object checks before git 2.46.
func (b *branch) receive(ctx context.Context, quarantined git) (result BranchResult, err error) {
	e, err := startExport(ctx, b.Guest)
	if err != nil {
		return result, err
	}
	defer e.close(ctx)
	earlier, err := b.earlierChanges(ctx)
	if err != nil {
		return result, err
	}
	staged := staging{export: e, BranchRequest: b.BranchRequest}
	if err := staged.fill(ctx, b.old, earlier); err != nil {
		return result, err
	}
	result.Missed, result.Foreign = staged.repositories, staged.foreign
	known, err := b.git.commitsAmong(ctx, staged.history)
	if err != nil {
		return result, err
	}
	if result.Tip, err = e.pack(ctx, b.Message, known); err != nil {
		return result, err
	}
	pack, err := b.Guest.Open(ctx, e.dir+"/pack")
	if err != nil {
		return result, err
	}
	defer pack.Close()
	limited := &io.LimitedReader{R: pack, N: maxPack}
	if _, err = quarantined.feed(ctx, limited, "index-pack", "--stdin", "--strict"); limited.N == 0 {
		return result, errs.LimitExceeded.Errorf("the sandbox's commits take more than %d GiB", maxPack>>30)
	}
	if err == nil {
		_, err = quarantined.run(ctx, "rev-list", "--objects", "--quiet", result.Tip+"^{commit}", "--not", "--all", "--")
	}
	if refused(err) {
		err = errs.Corrupt.Errorf("the sandbox's commits fail git's checks; run `git fsck --strict` in it: %w", err)
	}
	return result, err
}

func (b *branch) describe(ctx context.Context, g git, result *BranchResult) error {
	const shape = "--format=%T%n%P%n%B"
	now, err := g.run(ctx, "log", "--no-show-signature", "-1", shape, result.Tip, "--")
	if err != nil {
		return err
	}
	result.Tree, _, _ = strings.Cut(now, "\n")
	// Applying twice should not replace a commit with one that differs in its date alone.
	if b.loose {
		if before, _ := g.run(ctx, "log", "--no-show-signature", "-1", shape, b.old, "--"); before == now {
			result.Tip = b.old
		}
	}
	log, err := g.run(ctx, "log", "--no-show-signature", "--ignore-missing", "--format=%H %s", "-n", strconv.Itoa(historyWindow),
		result.Tip, "--not", "HEAD", cmp.Or(b.old, "HEAD"), "--")
	if err != nil {
		return err
	}
	result.Commits = parseCommits(log)
	since, err := b.startingPoint(ctx, g, result.Tip)
	if err != nil {
		return err
	}
	raw, err := g.run(ctx, "diff-tree", "-r", "--raw", "--no-renames", "-z", since, result.Tip, "--")
	for _, c := range parseRaw(raw) {
		operation := cmp.Or(map[string]tree.Operation{"A": tree.Added, "D": tree.Deleted}[c.status], tree.Modified)
		result.Changes = append(result.Changes, tree.Change{Path: c.path, Operation: operation})
		if c.newMode == submoduleMode {
			result.Missed = append(result.Missed, c.path)
		}
	}
	return err
}

// findLosses names what the new tip lacks, of the old one and of the changes.
func (b *branch) findLosses(ctx context.Context, g git, result *BranchResult) error {
	if b.old != "" {
		log, err := g.run(ctx, "log", "--no-show-signature", "--ignore-missing", "--format=%H %s", "-n", strconv.Itoa(historyWindow),
			b.old, "--not", "HEAD", result.Tip, "--")
		if err != nil {
			return err
		}
		result.Dropped = slices.DeleteFunc(parseCommits(log), func(c Commit) bool { return b.loose && c.ID == b.old })
	}
	files, err := g.run(ctx, "ls-tree", "-r", "--name-only", "-z", result.Tip)
	if err != nil {
		return err
	}
	carried := map[string]bool{}
	for path := range strings.SplitSeq(files, "\x00") {
		carried[path] = true
	}
	repositories := result.Missed
	for _, c := range b.Changes {
		if c.Operation != tree.Deleted && !carried[c.Path] && !slices.ContainsFunc(repositories, func(dir string) bool { return tree.Within(c.Path, dir) }) {
			result.Missed = append(result.Missed, c.Path)
		}
	}
	slices.Sort(result.Missed)
	result.Missed = slices.Compact(result.Missed)
	return nil
}

func (b *branch) startingPoint(ctx context.Context, g git, tip string) (string, error) {
	if b.old != "" {
		return b.old, nil
	}
	since, err := g.run(ctx, "merge-base", "HEAD", tip)
	if refused(err) {
		return g.run(ctx, "hash-object", "-t", "tree", os.DevNull)
	}
	return since, err
}

func (b *branch) publish(ctx context.Context, quarantine, tip string) error {
	if tip == b.old {
		return nil
	}
	packs, err := os.ReadDir(filepath.Join(quarantine, "pack"))
	if err != nil {
		return err
	}
	for _, pack := range packs {
		if strings.HasSuffix(pack.Name(), ".pack") {
			if err := b.admit(ctx, filepath.Join(quarantine, "pack", pack.Name())); err != nil {
				return err
			}
		}
	}
	// With the old value given, git refuses if the branch has changed since it was checked.
	_, err = b.git.run(ctx, "update-ref", "--no-deref", "--create-reflog", "-m", b.stamp(), b.ref, tip, b.old)
	if refused(err) {
		return errs.Conflict.Errorf("the branch could not be set; try again or choose another name: %w", err)
	}
	return err
}

func (b *branch) admit(ctx context.Context, path string) error {
	pack, err := os.Open(path)
	if err != nil {
		return err
	}
	defer pack.Close()
	_, err = b.git.feed(ctx, pack, "index-pack", "--stdin")
	return err
}
