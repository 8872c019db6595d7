package store

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/audit"
)

func goDistribution(b *testing.B) (contents [][]byte, size int64) {
	root, err := exec.CommandContext(b.Context(), "go", "env", "GOROOT").Output()
	require.NoError(b, err)
	require.NoError(b, filepath.WalkDir(strings.TrimSpace(string(root))+"/", func(path string, d fs.DirEntry, err error) error {
		if err != nil || !d.Type().IsRegular() {
			return err
		}
		data, err := os.ReadFile(path)
		contents, size = append(contents, data), size+int64(len(data))
		return err
	}))
	return contents, size
}

// BenchmarkFirstCopy hashes, compresses, indexes and syncs the files of the Go distribution.
func BenchmarkFirstCopy(b *testing.B) {
	const workers = 4
	contents, size := goDistribution(b)
	b.SetBytes(size)
	for b.Loop() {
		s := open(b, embedded(b))
		batch := begin(b, s)
		var group errgroup.Group
		for w := range workers {
			group.Go(func() (err error) {
				for i := w; i < len(contents) && err == nil; i += workers {
					_, _, err = batch.PutBlob(b.Context(), bytes.NewReader(contents[i]))
				}
				return err
			})
		}
		require.NoError(b, group.Wait())
		require.NoError(b, batch.Commit(b.Context()))
		used, err := s.DiskUse(b.Context())
		require.NoError(b, err)
		b.ReportMetric(float64(used)/1e6, "MB-stored")
	}
}

// BenchmarkEdit takes the lease, stores one file three folders deep, and appends a checkpoint.
func BenchmarkEdit(b *testing.B) {
	for _, history := range []int{10, 10_000} {
		b.Run(fmt.Sprint("after ", history), func(b *testing.B) {
			s, content := open(b, embedded(b)), files{}
			for i := range 15_000 {
				content[fmt.Sprintf("src/%d/%d.go", i%100, i)] = strconv.Itoa(i)
			}
			c, n := save(b, s, "t", content), 0
			edit := func() {
				var err error
				n++
				c, err = trySave(b, s, "t", c.Root, files{"src/1/1.go": fmt.Sprint("edit ", n)})
				require.NoError(b, err)
			}
			for range history {
				edit()
			}
			for b.Loop() {
				edit()
			}
		})
	}
}

func BenchmarkCalls(b *testing.B) {
	ctx, options := b.Context(), embedded(b)
	s := open(b, options)
	v := s.Checkpoints("")
	save(b, s, "t", files{"a": "text"})
	closing := func(c interface{ Close() error }, err error) error {
		if err != nil {
			return err
		}
		return c.Close()
	}
	for name, call := range map[string]func() error{
		"open":   func() error { return closing(Open(ctx, options)) },
		"create": func() error { return closing(Open(ctx, embedded(b))) },
		"batch":  func() error { return closing(v.Begin(ctx)) },
		"audit":  func() error { return s.Audit().Append(ctx, audit.Entry{Kind: audit.Command, Subject: "go test ./..."}) },
		"head":   func() error { _, err := v.Head(ctx, "t"); return err },
		"read":   func() error { return v.CheckBlob(ctx, tree.Sum([]byte("text"))) },
		"lease": func() error {
			l, err := v.AwaitWriter(ctx, "t")
			if err == nil {
				l.Release()
			}
			return err
		},
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				require.NoError(b, call())
			}
		})
	}
}
