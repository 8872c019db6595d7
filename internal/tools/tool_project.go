package tools

import (
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

func diffTool() tool {
	return define(spec{
		name: "diff",
		description: "Show changes as a git patch: by default, all work in the sandbox that is not yet applied. " +
			"Leaves out .git, and ignored files unless paths names them.",
		effect: readOnly,
		params: []param{
			{name: "from", doc: "An id, a label, another sandbox, previous, project or base (the default)"},
			{name: "to", doc: "Likewise (default now)"},
			{name: "paths", doc: "Only these files or folders"},
			{name: "offset", doc: "Where to continue a long patch"},
		},
	}, (*service.Service).Diff, func(p *printer, request service.DiffRequest, r service.DiffResult) {
		if r.ChangedCount == 0 {
			p.line("No changes.")
			return
		}
		if request.Offset == 0 {
			p.changes("changed", r.Changes)
		}
		p.block(r.Patch)
		if request.Offset > 0 && r.Patch == "" {
			p.line("The patch ends before that offset.")
		}
		if r.NextOffset > 0 {
			p.line("[the patch goes on: continue with offset=%d]", r.NextOffset)
		}
	})
}

func applyTool() tool {
	return define(spec{
		name: "apply",
		description: "Write the sandbox's changes and commits to the user's real project, when the work is done. Merges with their own work, " +
			"all or nothing, and may need their approval. After a conflict, pull, resolve and apply again.",
		effect: destructive | idempotent,
		params: []param{
			{name: "paths", doc: "Only these files or folders, and no commits"},
			{name: "commits", doc: "false leaves the commits behind"},
			{name: "dry_run", doc: "Only show what would be written"},
			{name: "branch", doc: "Put the sandbox's commits and changes on this new git branch instead"},
		},
	}, (*service.Service).Apply, renderApply)
}

func renderApply(p *printer, _ service.ApplyRequest, r service.ApplyResult) {
	place := "the project"
	if r.Branch != "" {
		place = "the branch " + showPath(r.Branch)
	}
	for _, branch := range r.Branches {
		verb := "Landed"
		if r.DryRun {
			verb = "Would land"
		}
		p.line("%s %s.", verb, text.Line(branch.Summary))
		for _, commit := range branch.Commits {
			p.line("  %s", text.Line(commit.String()))
		}
		p.changes("changed by those commits", branch.Changes)
	}
	switch {
	case r.ChangedCount == 0:
		p.line("There are no file changes to write to %s.", place)
	case r.DryRun:
		p.changes("would be written to "+place+" (dry run)", r.Changes)
	default:
		p.changes("written to "+place, r.Changes)
	}
}

func pullTool() tool {
	return define(spec{
		name: "pull",
		description: "Merge the user's newer edits and commits from the real project into the sandbox. " +
			"A sandbox with no unapplied work does this by itself.",
		effect: destructive | idempotent,
		params: []param{
			{name: "paths", doc: "Only these files or folders"},
			{
				name: "on_conflict", enum: service.ConflictModes(),
				doc: "Change nothing (the default), write conflict markers, or let one side win",
			},
		},
	}, (*service.Service).Pull, func(p *printer, request service.PullRequest, r service.PullResult) {
		if r.ChangedCount == 0 {
			p.line("The pull changed no file.")
		}
		p.changes("changed in the sandbox", r.Changes)
		switch {
		case len(r.Conflicts) == 0:
		case request.OnConflict == "markers":
			p.line("Conflicts that you must settle. An apply refuses files that still hold the markers:")
		default:
			p.line("Conflicts, settled with on_conflict=%s:", request.OnConflict)
		}
		for _, path := range r.Conflicts {
			p.line("  %s", showPath(path))
		}
		p.checkpoint(r.Checkpoint)
	})
}
