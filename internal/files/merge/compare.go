package merge

import (
	"context"
	"strings"

	"sandbox-mcp/internal/files/tree"
)

// A Comparison is both versions of a text in the style [Readable], with the lines in which they differ.
type Comparison struct {
	Before, After []byte
	Changes       []LineChange
	Remark        string // a change of encoding, which the lines do not show
}

// A LineChange says that some old lines became some new ones. Lines count from zero, and each range excludes its end.
type LineChange struct {
	OldFrom int `json:"old_from"`
	OldTo   int `json:"old_to"`
	NewFrom int `json:"new_from"`
	NewTo   int `json:"new_to"`
}

// Compare compares the two sides of a delta by line. It returns nil if either is binary, or too large.
func Compare(ctx context.Context, objects tree.Objects, d tree.Delta) (*Comparison, error) {
	contents, remark, err := readableTexts(ctx, objects, leafOnly(d.Old), leafOnly(d.New))
	if contents == nil {
		return nil, err
	}
	compared := &Comparison{Before: contents[0], After: contents[1], Remark: strings.Trim(remark, "\\ \n")}
	texts := cut(contents...)
	for _, h := range newDiffer().diff(texts[0].ids, texts[1].ids) {
		compared.Changes = append(compared.Changes, LineChange{h.old.from, h.old.to, h.new.from, h.new.to})
	}
	return compared, nil
}
