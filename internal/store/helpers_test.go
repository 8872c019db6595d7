package store

import (
	"io"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/pack"
)

type files map[string]string

func noise(seed, size int) string {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(data)
	return string(data)
}

// large is content that needs a pack in the bucket.
func large(seed int) string { return noise(seed, pack.MaxInline+1000) }

func blobOf(content string) objectID { return blobID(tree.Sum([]byte(content))) }

func begin(tb testing.TB, s *Store) checkpoint.Batch {
	b, err := s.Checkpoints("").Begin(tb.Context())
	require.NoError(tb, err)
	tb.Cleanup(func() { b.Close() })
	return b
}

func put(tb testing.TB, b checkpoint.Batch, root tree.Hash, content files) (tree.Hash, error) {
	builder := tree.NewBuilder(b, root)
	for path, text := range content {
		hash, err := b.PutBytes(tb.Context(), []byte(text))
		if err == nil {
			err = builder.Set(tb.Context(), path, tree.Entry{Kind: tree.File, Size: int64(len(text)), Hash: hash})
		}
		if err != nil {
			return tree.Hash{}, err
		}
	}
	return builder.Finish(tb.Context())
}

// trySave appends a checkpoint whose files are content on top of the state root.
func trySave(tb testing.TB, s *Store, history string, root tree.Hash, content files) (c checkpoint.Checkpoint, err error) {
	ctx, v := tb.Context(), s.Checkpoints("")
	l, err := v.AwaitWriter(ctx, history)
	if err != nil {
		return c, err
	}
	defer l.Release()
	b, err := v.Begin(ctx)
	if err != nil {
		return c, err
	}
	defer b.Close()
	c = checkpoint.Checkpoint{ID: checkpoint.NewID(), History: history, CreatedAt: time.Now(), Reason: checkpoint.Automatic}
	if head, err := v.Head(ctx, history); err != nil {
		return c, err
	} else if head != nil {
		c.Parent = head.ID
	}
	if c.Root, err = put(tb, b, root, content); err != nil {
		return c, err
	}
	return c, v.Append(ctx, c, c.Parent, l, b)
}

func save(tb testing.TB, s *Store, history string, content files) checkpoint.Checkpoint {
	tb.Helper()
	c, err := trySave(tb, s, history, tree.Empty, content)
	require.NoError(tb, err)
	return c
}

func tryLoad(tb testing.TB, s *Store, id string) (files, error) {
	ctx, v, content := tb.Context(), s.Checkpoints(""), files{}
	c, err := v.Get(ctx, id)
	if c == nil {
		return nil, err
	}
	return content, tree.Walk(ctx, v, c.Root, func(path string, e tree.Entry) error {
		if e.Kind != tree.File {
			return nil
		}
		r, err := v.OpenBlob(ctx, e.Hash)
		if err != nil {
			return err
		}
		defer r.Close()
		data, err := io.ReadAll(r)
		content[path] = string(data)
		return err
	})
}

func requireSaved(tb testing.TB, s *Store, id string, want files) {
	tb.Helper()
	got, err := tryLoad(tb, s, id)
	require.NoError(tb, err)
	require.Len(tb, got, len(want))
	for path := range want {
		require.Equal(tb, blobOf(want[path]), blobOf(got[path]), path)
	}
}

func verify(tb testing.TB, s *Store) []Damage {
	tb.Helper()
	report, err := s.Verify(tb.Context())
	require.NoError(tb, err)
	return report.Damage
}

func gc(tb testing.TB, s *Store, options GCOptions) GCReport {
	tb.Helper()
	report, err := s.GC(tb.Context(), options)
	require.NoError(tb, err)
	return report
}

func tryDeleteHistory(tb testing.TB, s *Store, history string) error {
	l, err := s.Checkpoints("").AwaitWriter(tb.Context(), history)
	if err != nil {
		return err
	}
	defer l.Release()
	return s.Checkpoints("").DeleteHistory(tb.Context(), history, l)
}

func deleteHistory(tb testing.TB, s *Store, history string) {
	tb.Helper()
	require.NoError(tb, tryDeleteHistory(tb, s, history))
}

func packs(tb testing.TB, s *Store) map[string]int64 {
	sizes, err := s.bucket.List(tb.Context())
	require.NoError(tb, err)
	maps.DeleteFunc(sizes, func(name string, _ int64) bool { return strings.HasSuffix(name, markSuffix) })
	return sizes
}
