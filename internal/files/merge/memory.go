package merge

import (
	"context"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/budget"
)

// What a comparison takes of a server's memory budget. The number of lines is not known before a file is read.
const (
	bytesPerByte = 2 // the content, and what is made of it
	bytesPerLine = 64
	shortLine    = 8
)

// takeMemory waits until there is memory to compare some entries.
func takeMemory(ctx context.Context, entries ...tree.Entry) (release func(), _ error) {
	var bytes int64
	for _, e := range entries {
		size := min(contentSize(e), maxText)
		bytes += bytesPerByte*size + bytesPerLine*min(size/shortLine, maxLines)
	}
	return budget.Take(ctx, budget.Work, bytes)
}

// memory returns the most that the search for similar content holds.
func (s *renameSearch) memory() int64 {
	if len(s.deleted) == 0 || len(s.added) == 0 {
		return 0
	}
	var bytes int64
	for _, list := range [][]*candidate{s.deleted, s.added} {
		for _, c := range list {
			bytes += min(c.Size, maxSimilarSize)
		}
	}
	return bytesPerByte * min(bytes, maxSimilarBytes)
}
