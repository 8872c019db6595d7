package gitrepo

import (
	"context"
	"errors"
	"fmt"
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
	commits, err := missing(ctx, project, guest, fmt.Sprintf("-n %d", maxUnapplied))
	return commits[:min(len(commits), maxUnapplied)], err
}

// TipsLeft lists the commits at the sandbox's HEAD, branches, tags and stash that the project lacks.
func TipsLeft(ctx context.Context, project string, guest Guest) ([]Commit, error) {
	return missing(ctx, project, guest, "--no-walk --tags")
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

func missing(ctx context.Context, project string, guest Guest, options string) ([]Commit, error) {
	log, err := guest.Run(ctx, guestPrelude+fmt.Sprintf(`test -e .git || exit 0
git log --ignore-missing --format='%%H %%<(%d,trunc)%%s' %s HEAD --branches refs/stash -- 2>/dev/null || true`, maxSubject, options))
	if err != nil {
		return nil, fmt.Errorf("list the sandbox's commits: %w", err)
	}
	commits := parseCommits(log)
	names := make([]string, len(commits))
	for i, c := range commits {
		names[i] = c.ID
	}
	known, err := inProject(project).commitsAmong(ctx, names)
	if errors.Is(err, errs.Unavailable) {
		// With no git on the host there is nothing to compare with, and no use for a commit.
		return nil, nil
	} else if err != nil && !refused(err) {
		return nil, err
	}
	return slices.DeleteFunc(commits, func(c Commit) bool { return slices.Contains(known, c.ID) }), nil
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
