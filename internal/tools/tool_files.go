package tools

import (
	"encoding/base64"
	"strings"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

func encodingParam() param {
	return param{name: "encoding", enum: []string{service.EncodingText, service.EncodingBase64}}
}

func readTool() tool {
	return define(spec{
		name:        "read",
		description: "Read a file's exact text, view an image or list a folder in the sandbox, now or at a checkpoint. Long files come in pages.",
		effect:      readOnly,
		params: []param{
			{name: "path", required: true},
			{name: "offset", doc: "First line, from 1 (base64: first byte, from 0)"},
			{name: "limit", doc: "Most lines (base64: bytes)"},
			{name: "line_numbers"},
			encodingParam(),
			{name: "charset", doc: "If not UTF-8, such as shift_jis or windows-1252"},
			{name: "checkpoint", doc: "An id, a label, previous, base, or project for the user's own files"},
		},
	}, (*service.Service).Read, renderRead)
}

func renderRead(p *printer, request service.ReadRequest, r service.ReadResult) {
	switch {
	case r.Kind == wire.KindDirectory:
		renderEntries(p, r.Entries)
	case r.Content != "" && request.LineNumbers && request.Encoding != service.EncodingBase64:
		number := max(request.Offset, 1)
		for line := range strings.Lines(r.Content) {
			p.line("%d\t%s", number, line)
			number++
		}
	case r.Content != "":
		p.block(r.Content)
	case r.Image != nil:
		p.line("[%s: %s, %s]", showPath(request.Path), r.MediaType, text.Size(r.Size))
	case r.Size == 0:
		p.line("[the file is empty]")
	case r.Kind != wire.KindFile && request.Encoding != service.EncodingBase64:
		p.line("[%s is binary: %s, %s, mode %s. Read its bytes with encoding=base64, or if it is UTF-16 text, set charset.]",
			showPath(request.Path), r.MediaType, text.Size(r.Size), r.Mode)
	default:
		p.line("[nothing at this offset; the file has %s]", text.Size(r.Size))
	}
	if r.Image != nil {
		p.images = append(p.images, mcp.NewImageContent(base64.StdEncoding.EncodeToString(r.Image), r.MediaType))
	}
	if r.Marked {
		p.line("[saved as %s with a byte-order mark, which write and edit keep]", r.Charset)
	} else if r.Charset != "" {
		p.line("[converted from %s]", r.Charset)
	}
	if r.NextOffset > 0 {
		p.line("[there is more: continue with offset=%d]", r.NextOffset)
	}
}

func renderEntries(p *printer, entries []service.Entry) {
	for _, entry := range entries {
		switch name := text.Line(entry.Name); entry.Kind {
		case service.EntryDirectory:
			p.line("%s/", name)
		case service.EntryLink:
			p.line("%s -> %s", name, showPath(entry.Target))
		default:
			p.line("%s", name)
		}
	}
	if len(entries) == 0 {
		p.line("[no entries]")
	}
}

func writeTool() tool {
	return define(spec{
		name:        "write",
		description: "Create or replace a file in the sandbox. Makes parent folders, and keeps an existing file's mode, byte-order mark and line ends.",
		effect:      destructive | idempotent,
		params: []param{
			{name: "path", required: true},
			{name: "content", required: true},
			encodingParam(),
			{name: "charset", doc: "As for read"},
			{name: "mode", doc: `Octal, such as "0755"`},
		},
	}, (*service.Service).Write, func(p *printer, request service.WriteRequest, r service.WriteResult) {
		p.line("Wrote %s (%s)", showPath(request.Path), r.Operation)
		p.checkpoint(r.Checkpoint)
	})
}

func editTool() tool {
	return define(spec{
		name: "edit",
		description: "Replace exact text in a file in the sandbox. old_text must match once, unless replace_all is set. " +
			"Every other byte stays, and so does the style of line ends.",
		effect: destructive,
		params: []param{
			{name: "path", required: true},
			{name: "old_text"},
			{name: "new_text"},
			{name: "replace_all"},
			{name: "edits", doc: "Several edits instead: in order, all or none", items: []param{
				{name: "old_text", required: true}, {name: "new_text", required: true}, {name: "replace_all"},
			}},
			{name: "charset", doc: "As for read"},
		},
	}, (*service.Service).Edit, func(p *printer, request service.EditRequest, r service.EditResult) {
		p.line("Edited %s: %s, from line %d", showPath(request.Path), text.Count(r.Replacements, "replacement"), r.Line)
		p.checkpoint(r.Checkpoint)
	})
}

func searchTool() tool {
	return define(spec{
		name: "search",
		description: "Find lines by pattern in the sandbox, or with no pattern list files by glob. " +
			"Skips .git, ignored and binary files unless path names them.",
		effect: readOnly,
		params: []param{
			{name: "pattern", doc: "RE2 regular expression"},
			{name: "glob", doc: "Such as *.go, src/**/*.ts or !*.md"},
			{name: "path", doc: "Folder or file to search"},
			{name: "ignore_case"},
			{name: "context", doc: "Lines before and after each match"},
			{name: "charset", doc: "As for read"},
		},
	}, (*service.Service).Search, renderSearch)
}

// renderSearch prints lines as grep does.
func renderSearch(p *printer, request service.SearchRequest, r service.SearchResult) {
	var lastPath string
	var nextLine int
	for _, match := range r.Matches {
		path, first := text.Line(match.Path), match.Line-len(match.Before)
		if request.Context > 0 && p.Len() > 0 && (path != lastPath || first != nextLine) {
			p.line("--")
		}
		for i, line := range match.Before {
			p.line("%s-%d-%s", path, first+i, line)
		}
		p.line("%s:%d:%s", path, match.Line, match.Text)
		for i, line := range match.After {
			p.line("%s-%d-%s", path, match.Line+1+i, line)
		}
		lastPath, nextLine = path, match.Line+1+len(match.After)
	}
	for _, path := range r.Paths {
		p.line("%s", text.Line(path))
	}
	if r.Truncated {
		p.line("[there are more: narrow the pattern, glob, path or context]")
	} else if r.Searched != nil {
		renderSearched(p, request, r.Searched)
	}
}

func renderSearched(p *printer, request service.SearchRequest, searched *service.Searched) {
	switch where, files := showPath(searched.Path), text.Count(searched.Files, "file"); {
	case request.Glob == "":
		p.line("[no matches in %s: searched %s]", where, files)
	case searched.Files == 0:
		p.line("[no matches in %s: no file there fits the glob]", where)
	default:
		p.line("[no matches in %s: searched %s chosen by the glob]", where, files)
	}
	if strings.Contains(request.Pattern, `\n`) || strings.Contains(request.Pattern, "\n") {
		p.line("[a match cannot span lines: search for one, and set context]")
	}
	if len(searched.Ignored) > 0 {
		p.line("[skipped what is ignored, such as %s; to search that, name it in path]", showPath(strings.Join(searched.Ignored, ", ")))
	}
}
