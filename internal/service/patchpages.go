package service

import (
	"bytes"
	"context"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

// The patches that wait for their next page are limited in number, and in the bytes that all but the newest hold.
const (
	maxPagedPatches = 16
	maxPagedBytes   = 16 << 20
)

// maxPatchAhead is how much of a patch is kept beyond its page. Once that is used up, the files are compared again.
const maxPatchAhead = 4 << 20

// A patchPlace is where a page of a patch starts.
type patchPlace struct {
	sandbox    sandbox.Ref
	difference tree.Hash
	style      merge.Style
	offset     int
}

// A pagedPatch gives a patch page by page, and compares each file once. It masks the patch before it cuts it.
type pagedPatch struct {
	place   patchPlace // of the next page
	masking mask.Writer
	omitted []string

	skip     int          // how much of what is written next lies before the place
	ahead    bytes.Buffer // what is written from the place on
	room     int          // the most that ahead may hold
	dropped  bool         // something was written that ahead had no room for
	nextFile int
}

func newPagedPatch(place patchPlace, masker *mask.Masker) *pagedPatch {
	p := &pagedPatch{place: place, skip: place.offset}
	p.masking = mask.Writer{Masker: masker, To: p}
	return p
}

func (p *pagedPatch) Write(data []byte) (int, error) {
	skipped := min(p.skip, len(data))
	p.skip -= skipped
	rest := data[skipped:]
	if free := p.room - p.ahead.Len(); len(rest) > free {
		rest, p.dropped = rest[:free], true
	}
	p.ahead.Write(rest)
	return len(data), nil
}

// nextPage returns at most size bytes of the patch of d, and whether more follow.
func (p *pagedPatch) nextPage(ctx context.Context, d *workspace.Difference, size int) (page string, more bool, _ error) {
	part := merge.Part{From: p.nextFile, Enough: func() bool { return p.ahead.Len() > size }}
	if p.dropped && p.ahead.Len() <= size {
		*p = pagedPatch{place: p.place, skip: p.place.offset, masking: mask.Writer{Masker: p.masking.Masker, To: p}}
		part.From = 0
	}
	p.room = max(size, maxPatchAhead)
	next, omitted, err := d.WritePatchPart(ctx, &p.masking, p.place.style, part)
	if err == nil && next == len(d.Changed) && !p.dropped {
		err = p.masking.Flush()
	}
	if err != nil {
		return "", false, err
	}
	p.nextFile, p.omitted = next, append(p.omitted, omitted...)
	head := p.ahead.Bytes()
	if len(head) > size {
		head = head[:size+1]
	}
	page, more = firstPage(string(head), size)
	p.ahead.Next(len(page))
	p.place.offset += len(page)
	return page, more, nil
}

// firstPage returns at most size bytes of s, and whether more follow. It then ends after a line, or for an endless line
// after a character.
func firstPage(s string, size int) (page string, more bool) {
	if len(s) <= size {
		return s, false
	}
	page = text.Head(s, size)
	if end := strings.LastIndexByte(page, '\n'); end >= 0 {
		page = page[:end+1]
	}
	return page, true
}

// pagedPatches holds the patches whose next page may be asked for.
type pagedPatches struct {
	mu      sync.Mutex
	waiting []*pagedPatch // the oldest first
}

// take returns the patch that stopped at a place, or else one that starts from the top and skips to there.
func (ps *pagedPatches) take(place patchPlace, masker *mask.Masker) *pagedPatch {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for i, p := range ps.waiting {
		if p.place == place && p.masking.Masker.Equal(masker) {
			ps.waiting = slices.Delete(ps.waiting, i, i+1)
			return p
		}
	}
	return newPagedPatch(place, masker)
}

func (ps *pagedPatches) keep(p *pagedPatch) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	held := 0
	for i, older := range slices.Backward(ps.waiting) {
		held += older.ahead.Cap()
		if held > maxPagedBytes || len(ps.waiting)-i == maxPagedPatches {
			ps.waiting = slices.Delete(ps.waiting, 0, i+1)
			break
		}
	}
	ps.waiting = append(ps.waiting, p)
}
