package folder

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"hash"
	"io"
	"os"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
)

// A Spool keeps copies of files in a folder for a short while. What it finds no room for is
// only hashed, and must then be fetched from the file itself.
type Spool struct {
	path string
	used atomic.Bool
}

// NewSpool returns a spool that makes a folder of its own in parent, once it has something to keep.
func NewSpool(parent string) *Spool { return &Spool{path: filepath.Join(parent, rand.Text())} }

// put is a [BlobSink].
func (s *Spool) put(ctx context.Context, r io.Reader, _ int64) (tree.Hash, int64, error) {
	content := &hashingReader{ctx: ctx, from: r, sum: sha256.New()}
	name := filepath.Join(s.path, rand.Text())
	s.used.Store(true)
	errKeep := os.MkdirAll(s.path, 0o700)
	if errKeep == nil {
		_, errKeep = writeFile(unix.AT_FDCWD, name, tree.Entry{Mode: 0o600}, content, false)
	}
	if _, err := io.Copy(io.Discard, content); err != nil {
		return tree.Hash{}, 0, err
	}
	sum := tree.Hash(content.sum.Sum(nil))
	if errKeep == nil {
		_ = os.Rename(name, filepath.Join(s.path, sum.String())) // The spool then lacks it.
	}
	return sum, content.size, nil
}

// visit gives visit the content of e, if the spool has it. The spool may be nil.
func (s *Spool) visit(path string, e tree.Entry, visit Visitor) (found bool, _ error) {
	if s == nil || !s.used.Load() || e.Kind != tree.File {
		return false, nil
	}
	fd, st, err := new(access).file(unix.AT_FDCWD, filepath.Join(s.path, e.Hash.String()))
	if err != nil {
		return false, nil //nolint:nilerr // The file itself is read instead.
	}
	defer unix.Close(fd)
	return true, visit(path, e, newSource(fd, &st))
}

// Close removes the copies.
func (s *Spool) Close() {
	if s.used.Load() {
		_ = os.RemoveAll(s.path) // The next guest tries again.
	}
}

// A hashingReader ends with its context, and goes on giving its first error.
type hashingReader struct {
	ctx  context.Context
	from io.Reader
	sum  hash.Hash
	size int64
	err  error
}

func (r *hashingReader) Read(p []byte) (n int, _ error) {
	if r.err == nil {
		r.err = r.ctx.Err()
	}
	if r.err == nil {
		n, r.err = r.from.Read(p)
		r.sum.Write(p[:n])
		r.size += int64(n)
	}
	return n, r.err
}
