package tools

import (
	"encoding/base64"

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
			encodingParam(),
			{name: "checkpoint", doc: "An id, a label, previous, base, or project for the user's own files"},
		},
	}, (*service.Service).Read, renderRead)
}

func renderRead(p *printer, request service.ReadRequest, r service.ReadResult) {
	switch {
	case r.Kind == wire.KindDirectory:
		renderEntries(p, r.Entries)
	case r.Content != "":
		p.block(r.Content)
	case r.Image != nil:
		p.line("[%s: %s, %s]", showPath(request.Path), r.MediaType, text.Size(r.Size))
	case r.Size == 0:
		p.line("[the file is empty]")
	case r.Kind != wire.KindFile && request.Encoding != service.EncodingBase64:
		p.line("[%s is binary: %s, %s, mode %s. Read its bytes with encoding=base64.]",
			showPath(request.Path), r.MediaType, text.Size(r.Size), r.Mode)
	default:
		p.line("[nothing at this offset; the file has %s]", text.Size(r.Size))
	}
	if r.Image != nil {
		p.images = append(p.images, mcp.NewImageContent(base64.StdEncoding.EncodeToString(r.Image), r.MediaType))
	}
	if r.Charset != "" {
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
		description: "Create or replace a file in the sandbox. Makes parent folders, and keeps an existing file's mode.",
		effect:      destructive | idempotent,
		params: []param{
			{name: "path", required: true},
			{name: "content", required: true},
			encodingParam(),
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
			{name: "old_text", required: true},
			{name: "new_text", required: true},
			{name: "replace_all"},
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
			"Skips .git, ignored and binary files unless path points into them.",
		effect: readOnly,
		params: []param{
			{name: "pattern", doc: "RE2 regular expression"},
			{name: "glob", doc: "Such as *.go or src/**/*.ts"},
			{name: "path", doc: "Folder or file to search"},
			{name: "ignore_case"},
		},
	}, (*service.Service).Search, func(p *printer, _ service.SearchRequest, r service.SearchResult) {
		for _, match := range r.Matches {
			p.line("%s:%d:%s", text.Line(match.Path), match.Line, match.Text)
		}
		for _, path := range r.Paths {
			p.line("%s", text.Line(path))
		}
		if p.Len() == 0 {
			p.line("[no matches]")
		}
		if r.Truncated {
			p.line("[there are more: narrow the pattern, glob or path]")
		}
	})
}
