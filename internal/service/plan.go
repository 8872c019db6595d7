package service

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

// A person who is asked about an apply sees this many files and commits of each part, and this much of the patch.
const (
	describedFiles   = 200
	describedCommits = 20
	describedPatch   = 32 << 10
)

// planSubject is the first line of the prompt for an apply. Some clients show little more, so it starts with
// what is surprising, and names the files that steer the host before the others.
func planSubject(plan *workspace.Plan) string {
	paths, seen := []string{}, map[string]bool{}
	add := func(path string) {
		if !seen[path] {
			paths, seen[path] = append(paths, path), true
		}
	}
	for _, path := range plan.Steering {
		add(path)
	}
	var parts []string
	for _, change := range plan.Changed {
		add(change.Path)
	}
	for _, branch := range plan.Branches {
		parts = append(parts, branchSummary(branch))
		for _, change := range branch.Changed {
			add(change.Path)
		}
	}
	parts = append(parts, strings.TrimSuffix(text.Count(len(paths), "file")+": "+some(paths), ": "))
	if len(plan.Surprises) == 0 {
		return strings.Join(parts, ", and ")
	}
	return strings.Join(plan.Surprises, " ") + " In all: " + strings.Join(parts, ", and ")
}

func branchSummary(branch workspace.Branch) string {
	summary := text.Count(len(branch.Commits), "commit") + " on " + branch.Title()
	switch {
	case len(branch.Commits) == 0:
		summary = "a reset of " + branch.Title()
	case branch.Replayed:
		summary += ", replayed on the project's newer commits"
	}
	if !branch.CheckedOut {
		summary += ", which is not checked out"
	}
	return summary
}

// branchesMoved with files also lists those that a branch changes and the working tree does not show.
func (c *call) branchesMoved(plan *workspace.Plan, files bool) (moved []BranchMoved) {
	for _, b := range plan.Branches {
		moved = append(moved, BranchMoved{
			Name: b.Name, Repository: b.Repository, Summary: branchSummary(b), Rewritten: len(b.Lost) > 0,
			Commits: slices.Clone(b.Commits[:min(len(b.Commits), describedCommits)]), CommitCount: len(b.Commits),
		})
		if files && !b.InFiles {
			moved[len(moved)-1].Changes = c.allChanges(b.Changed)
		}
	}
	return moved
}

func markedPaths(plan *workspace.Plan) []string { return slices.Sorted(maps.Keys(plan.Marks)) }

// describePlan shows a person each commit, each file with its count of lines, and then the patch.
func (c *call) describePlan(ctx context.Context, plan *workspace.Plan) (string, error) {
	var b strings.Builder
	for _, line := range slices.Concat(plan.Surprises, plan.Notes) {
		b.WriteString(text.Visible(line) + "\n")
	}
	var patches []*workspace.Difference
	for i, branch := range plan.Branches {
		fmt.Fprintf(&b, "%s:\n", text.Line(branchSummary(branch)))
		// A commit that stands for uncommitted changes has a new id each time, so only titles are shown.
		for _, commit := range branch.Commits[:min(len(branch.Commits), describedCommits)] {
			fmt.Fprintf(&b, "commit   %s\n", text.Line(commit.Subject))
		}
		if more := len(branch.Commits) - describedCommits; more > 0 {
			fmt.Fprintf(&b, "and %s\n", text.Count(more, "older commit"))
		}
		if err := describeFiles(ctx, &b, &plan.Branches[i].Difference, plan.Marks); err != nil {
			return "", err
		}
		if !branch.InFiles {
			patches = append(patches, &plan.Branches[i].Difference)
		}
	}
	if len(plan.Branches) > 0 && len(plan.Changed) > 0 {
		b.WriteString("In the working tree:\n")
	}
	if err := describeFiles(ctx, &b, &plan.Difference, plan.Marks); err != nil {
		return "", err
	}

	room := describedPatch
	for _, d := range append([]*workspace.Difference{&plan.Difference}, patches...) {
		if len(d.Changed) == 0 {
			continue
		}
		page := &pager{size: room}
		if _, _, err := page.fill(ctx, d, c.recordMasker()); err != nil {
			return "", err
		}
		b.WriteString("\n" + page.text())
		room -= len(page.text())
		if page.full {
			fmt.Fprintf(&b, "The patch goes on: see `sandbox-mcp diff --sandbox %s`.", c.name)
			break
		}
	}
	return b.String(), nil
}

func describeFiles(ctx context.Context, b *strings.Builder, d *workspace.Difference, marks map[string]string) error {
	for i, change := range d.Changed[:min(len(d.Changed), describedFiles)] {
		stat, err := d.Stat(ctx, i)
		if err != nil {
			return err
		}
		about := fmt.Sprintf("+%d -%d", stat.Added, stat.Deleted)
		if stat.Binary {
			about = "binary"
		}
		if to := d.RenamedTo(i); to != "" {
			about = "renamed to " + text.Line(to)
		} else if change.From != "" {
			about = "from " + text.Line(change.From) + ", " + about
		}
		if mark := marks[change.Path]; mark != "" {
			about += ", " + mark + " in the project"
		}
		fmt.Fprintf(b, "%-8s %s (%s)\n", change.Operation, text.Line(change.Path), about)
	}
	if more := len(d.Changed) - describedFiles; more > 0 {
		fmt.Fprintf(b, "and %d more\n", more)
	}
	return nil
}
