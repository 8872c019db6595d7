package tools

import (
	"time"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

const maxSummaryText = 160

func snapshotTool() tool {
	return define(spec{
		name: "snapshot",
		description: "Save a named checkpoint of the whole workspace, with .git and ignored files, to restore or fork later. " +
			"Unlike automatic checkpoints it is never pruned.",
		params: []param{
			{name: "label", doc: "A name to restore it by"},
			{name: "note", doc: "Text to keep with it"},
			{name: "artifacts", doc: "Paths of files to attach, such as reports"},
		},
	}, (*service.Service).Snapshot, func(p *printer, request service.SnapshotRequest, r service.SnapshotResult) {
		p.line("Saved checkpoint %s%s", r.Checkpoint, labelled(r.Label))
		if request.Note != "" {
			p.line("Its note is the resource %s", noteURI(r.Sandbox, r.Checkpoint))
		}
		for _, artifact := range r.Artifacts {
			p.line("Attached %s (%s) as the resource %s",
				showPath(artifact.Name), text.Size(artifact.Size), artifactURI(r.Sandbox, r.Checkpoint, artifact.Name))
		}
	})
}

func labelled(label string) string {
	if label == "" {
		return ""
	}
	return ` "` + showPath(label) + `"`
}

func restoreTool() tool {
	return define(spec{
		name: "restore",
		description: "Make the workspace exactly as it was at a checkpoint, undoing edits and shell commands alike. " +
			"The present state is saved first, so this too can be undone. Running processes are not rolled back.",
		effect: destructive,
		params: []param{{
			name: "checkpoint", required: true,
			doc: "An id, a label, previous (undo the last change) or base (drop all unapplied changes)",
		}},
	}, (*service.Service).Restore, func(p *printer, request service.RestoreRequest, r service.RestoreResult) {
		p.line("Restored %s. To undo this, restore %s.", showPath(request.Checkpoint), r.Undo)
		p.changes("changed", r.Changes)
		p.checkpoint(r.Checkpoint)
	})
}

func historyTool() tool {
	return define(spec{
		name:        "history",
		description: "List the sandbox's checkpoints, newest first, with what caused each.",
		effect:      readOnly,
		params:      []param{{name: "limit", doc: "How many (default 20)"}},
	}, (*service.Service).History, func(p *printer, _ service.HistoryRequest, r service.HistoryResult) {
		for _, c := range r.Checkpoints {
			p.line("%s  %s  %s%s  %s", c.ID, c.CreatedAt.UTC().Format(time.RFC3339), c.Reason, labelled(c.Label),
				text.Shorten(text.Line(c.Summary), maxSummaryText))
			if c.Note != "" {
				p.line("  note: %s (%s)", text.Shorten(text.Line(c.Note), maxSummaryText), noteURI(r.Sandbox, c.ID))
			}
			for _, artifact := range c.Artifacts {
				p.line("  artifact: %s", artifactURI(r.Sandbox, c.ID, artifact.Name))
			}
		}
		if len(r.Checkpoints) == 0 {
			p.line("There are no checkpoints yet.")
		}
		if r.Truncated {
			p.line("[there are older ones: raise limit]")
		}
	})
}
