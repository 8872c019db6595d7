package gitrepo

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/merge"
	"sandbox-mcp/internal/text"
	"sandbox-mcp/internal/tree"
)

const (
	// maxUnapplied is how many of a sandbox's newest commits are looked for in the project.
	maxUnapplied = 100
	maxSubject   = 200
)

// Unapplied lists the commits on the sandbox's HEAD, branches and stash that the project lacks, newest
// first and at most 100. A sandbox with no git or no repository has none.
func Unapplied(ctx context.Context, project string, guest Guest) ([]Commit, error) {
	commits, known, err := listCommits(ctx, project, guest, fmt.Sprintf("-n %d", maxUnapplied))
	commits = slices.DeleteFunc(commits, func(c Commit) bool { return slices.Contains(known, c.ID) })
	return commits[:min(len(commits), maxUnapplied)], err
}

// TipsLeft lists the commits at the sandbox's HEAD, branches, tags and stash that no ref of the project
// leads to, apart from those that the base had.
func TipsLeft(ctx context.Context, objects merge.Objects, base tree.Hash, project string, guest Guest) ([]Commit, error) {
	tips, known, err := listCommits(ctx, project, guest, "--no-walk --tags")
	if err != nil {
		return nil, err
	}
	// The project keeps a commit for a while after its branch was deleted or moved.
	var loose string
	if len(known) > 0 {
		loose, err = inProject(project).feed(ctx, strings.NewReader(strings.Join(known, "\n")+"\n"), "rev-list", "--stdin", "--not", "--all", "--")
	}
	r := &reader{ctx: ctx, objects: objects}
	inherited := slices.Collect(maps.Values(r.refs(r.at(folder(base), ".git"))))
	return slices.DeleteFunc(tips, func(c Commit) bool {
		return slices.Contains(known, c.ID) && (!strings.Contains(loose, c.ID) || slices.Contains(inherited, c.ID))
	}), errors.Join(err, r.err)
}

// OnBranch reports whether a branch of the project is known to hold a commit.
func OnBranch(ctx context.Context, project, commit string) bool {
	if !isObjectName(commit) {
		return false
	}
	found, err := inProject(project).run(ctx, "for-each-ref", "--count=1", "--contains", commit, "refs/heads")
	return err == nil && found != ""
}

// Taken returns the workspace's HEAD if the project's has merged it since the base, and otherwise "".
// The project lies at path.
func Taken(ctx context.Context, objects merge.Objects, path string, base, project, workspace tree.Hash) (string, error) {
	before, errBefore := Head(ctx, objects, base)
	theirs, errTheirs := Head(ctx, objects, project)
	ours, errOurs := Head(ctx, objects, workspace)
	if err := errors.Join(errBefore, errTheirs, errOurs); err != nil || !isObjectName(ours) || ours == before || theirs == before {
		return "", err
	}
	within := func(history string) bool {
		_, err := inProject(path).run(ctx, "merge-base", "--is-ancestor", ours, history)
		return err == nil
	}
	// A HEAD that the base had already was moved back on purpose.
	if !within(theirs) || within(before) {
		return "", ctx.Err()
	}
	return ours, ctx.Err()
}

// String names the commit in a few words.
func (c Commit) String() string {
	const shortID, shortSubject = 10, 50
	return text.Head(c.ID, shortID) + " " + text.Shorten(c.Subject, shortSubject)
}

// listCommits returns commits of the sandbox, and the ids of those that the project has too.
func listCommits(ctx context.Context, project string, guest Guest, options string) (commits []Commit, known []string, _ error) {
	log, err := guest.Run(ctx, guestPrelude+fmt.Sprintf(`test -e .git || exit 0
git log --ignore-missing --format='%%H %%<(%d,trunc)%%s' %s HEAD --branches refs/stash -- 2>/dev/null || true`, maxSubject, options))
	if err != nil {
		return nil, nil, fmt.Errorf("list the sandbox's commits: %w", err)
	}
	commits = parseCommits(log)
	names := make([]string, len(commits))
	for i, c := range commits {
		names[i] = c.ID
	}
	known, err = inProject(project).commitsAmong(ctx, names)
	if errors.Is(err, errs.Unavailable) {
		// With no git on the host there is nothing to compare with, and no use for a commit.
		return nil, nil, nil
	} else if err != nil && !refused(err) {
		return nil, nil, err
	}
	return commits, known, nil
}

func parseCommits(log string) []Commit {
	var commits []Commit
	for line := range strings.Lines(log) {
		if id, subject, _ := strings.Cut(line, " "); isObjectName(id) {
			commits = append(commits, Commit{id, strings.TrimSpace(strings.ToValidUTF8(subject[:min(len(subject), maxSubject)], ""))})
		}
	}
	return commits
}

// commitsAmong returns those of the names that are commits in the repository.
func (g git) commitsAmong(ctx context.Context, names []string) ([]string, error) {
	if len(names) == 0 {
		return nil, nil
	}
	out, err := g.feed(ctx, strings.NewReader(strings.Join(names, "\n")+"\n"), "cat-file", "--batch-check=%(objecttype) %(objectname)")
	var known []string
	for line := range strings.SplitSeq(out, "\n") {
		if name, ok := strings.CutPrefix(line, "commit "); ok {
			known = append(known, name)
		}
	}
	return known, err
}
