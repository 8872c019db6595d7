package review

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/support/atomicfile"
	"sandbox-mcp/internal/support/errs"
)

const (
	// maxViewed is how many marks are kept. The oldest go first.
	maxViewed = 20_000
	maxKey    = 64
)

// viewedMarks are the keys of the changes that were marked as viewed, in a file with one on each line. A key names
// exactly one change, so a mark holds in any sandbox and goes when the file changes. The browser cannot keep them, since
// it has separate storage for each port.
type viewedMarks struct {
	path string
	mu   sync.Mutex
}

type markRequest struct {
	Key    string `json:"key"`
	Viewed bool   `json:"viewed"`
}

func (v *viewedMarks) list(context.Context, struct{}) ([]string, error) {
	content, err := os.ReadFile(v.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read the viewed marks: %w; the file may be deleted", err)
	}
	return strings.Fields(string(content)), nil
}

func (v *viewedMarks) mark(ctx context.Context, r markRequest) (none struct{}, _ error) {
	if _, err := hex.DecodeString(r.Key); err != nil || r.Key == "" || len(r.Key) > maxKey {
		return none, errs.InvalidArgument.Errorf("a mark needs the key of a file that a review lists")
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	keys, err := v.list(ctx, none)
	if err != nil {
		return none, err
	}
	if keys = slices.DeleteFunc(keys, func(key string) bool { return key == r.Key }); r.Viewed {
		keys = append(keys, r.Key)
	}
	return none, atomicfile.Replace(v.path, []byte(strings.Join(keys[max(0, len(keys)-maxViewed):], "\n")), 0o600)
}
