package tools

import (
	"fmt"
	"strings"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

const (
	// maxChangeText leaves room in a result for a full excerpt of output beside the changes.
	maxChangeText = 3_000
	maxPathText   = 200
	maxFolders    = 8
)

// A printer collects what the model is shown of a result: text, and perhaps an image.
type printer struct {
	strings.Builder
	images []mcp.Content
}

// line adds a line, after ending the last one if need be.
func (p *printer) line(format string, args ...any) {
	p.endLine()
	fmt.Fprintf(p, format, args...)
}

// block adds text as it is.
func (p *printer) block(s string) {
	if s != "" {
		p.endLine()
		p.WriteString(s)
	}
}

func (p *printer) endLine() {
	if s := p.String(); s != "" && !strings.HasSuffix(s, "\n") {
		p.WriteByte('\n')
	}
}

// changes lists changes under a heading that follows their count, as in "3 files changed".
func (p *printer) changes(heading string, changes service.Changes) {
	if changes.ChangedCount == 0 {
		return
	}
	if changes.Shared {
		heading += ", by this command or by others that ran beside it"
	}
	p.line("%s %s:", text.Count(changes.ChangedCount, "file"), heading)
	start, shown := p.Len(), 0
	for _, change := range changes.Changed {
		if p.Len()-start > maxChangeText {
			break
		}
		if change.Folded {
			continue
		}
		if change.From == "" {
			p.line("  %s %s", change.Operation, showPath(change.Path))
		} else {
			p.line("  %s %s (from %s)", change.Operation, showPath(change.Path), showPath(change.From))
		}
		shown++
	}
	for _, folder := range changes.IgnoredFolders[:min(len(changes.IgnoredFolders), maxFolders)] {
		p.line("  %s %s/ (%s)", folder.Operation, showPath(folder.Path), text.Count(folder.Count, "ignored file"))
		shown += folder.Count
	}
	if rest := changes.ChangedCount - shown; rest > 0 {
		p.line("  and %d more", rest)
	}
}

func (p *printer) checkpoint(id string) {
	if id != "" {
		p.line("Checkpoint %s", id)
	}
}

// showPath escapes and shortens a path, so that a file's name cannot pass for further lines of the result.
func showPath(path string) string { return text.Shorten(text.Line(path), maxPathText) }
