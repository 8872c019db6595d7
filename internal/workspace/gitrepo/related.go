package gitrepo

import (
	"context"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
)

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
