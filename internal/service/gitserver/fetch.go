package gitserver

import (
	"bytes"
	"context"
	"io"
	"slices"
	"strconv"
	"strings"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// upload answers one command of a fetch.
func (e exchange) upload(ctx context.Context, body io.Reader) error {
	var command bytes.Buffer
	lines, err := readPackets(io.TeeReader(body, &command))
	switch {
	case err != nil || len(lines) == 0:
		return err
	case lines[0] == "command=ls-refs":
		return e.listRefs(ctx, lines)
	case lines[0] != "command=fetch":
		return errMalformed
	}
	request := gitrepo.FetchRequest{HasNone: true}
	for _, line := range lines {
		// A number that does not parse is left for git to refuse.
		switch word, value, _ := strings.Cut(line, " "); word {
		case "want":
			request.Wants = append(request.Wants, value)
		case "have":
			request.HasNone = false
		case "shallow":
			request.Shallow = append(request.Shallow, value)
		case "deepen":
			request.Depth, _ = strconv.Atoi(value)
		case "deepen-relative":
			request.Relative = true
		case "deepen-since":
			request.Since, _ = strconv.ParseInt(value, 10, 64)
		case "deepen-not":
			return errs.InvalidArgument.Errorf("--shallow-exclude does not work from a sandbox; use --depth or --shallow-since")
		}
	}
	if !e.mirror.Has(request) {
		if err := e.gate.Read(ctx, e.Request, "fetch from", func() error { return e.mirror.Fetch(ctx, request) }); err != nil {
			return err
		}
	}
	return e.mirror.UploadPack(ctx, &command, e.w)
}

// listRefs answers with the remote's refs as they are now. No object is fetched until git asks for it.
func (e exchange) listRefs(ctx context.Context, arguments []string) error {
	refs, err := e.list(ctx)
	if err != nil {
		return err
	}
	var prefixes, lines []string
	for _, argument := range arguments {
		if prefix, ok := strings.CutPrefix(argument, "ref-prefix "); ok {
			prefixes = append(prefixes, prefix)
		}
	}
	// The protocol lets a server list more than was asked for.
	const maxPrefixes = 1000
	all := len(prefixes) == 0 || len(prefixes) > maxPrefixes
	for _, ref := range refs {
		if !all && !slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(ref.Name, prefix) }) {
			continue
		}
		line := ref.ID + " " + ref.Name
		if ref.Target != "" {
			line += " symref-target:" + ref.Target
		}
		if ref.Peeled != "" {
			line += " peeled:" + ref.Peeled
		}
		lines = append(lines, line+"\n")
	}
	writePackets(e.w, lines...)
	return nil
}
