package merge

import (
	"bufio"
	"context"
	"io"

	"sandbox-mcp/internal/files/tree"
)

// WriteHunks writes the changed lines of one file or link for a person to read. Unlike [WritePatch] it
// writes no header, keeps text that is not UTF-8 as it is, and writes nothing for a binary file.
func WriteHunks(ctx context.Context, w io.Writer, objects Objects, d tree.Delta) error {
	contents, err := readTexts(ctx, objects, leafOnly(d.Old), leafOnly(d.New))
	if contents == nil {
		return err
	}
	p := patch{out: bufio.NewWriter(w)}
	p.hunks(cut(contents...))
	return p.out.Flush()
}
