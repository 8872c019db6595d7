package folder

import (
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"io/fs"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
)

const (
	// A job holds at most this much, so that one large folder keeps every worker busy.
	jobFiles = 128
	jobBytes = 8 << 20

	// tick is the longest step of the kernel's clock for files.
	tick = 10 * time.Millisecond
)

// A job is some files of one folder whose content is to be read.
type job struct {
	path    string
	node    *node
	indexes []int
	bytes   int64
}

func (s *scanner) queue(path string, n *node, stale []int) {
	if len(stale) == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	start, bytes := 0, int64(0)
	for end, i := range stale {
		bytes += n.entries[i].Size
		if end-start+1 == jobFiles || bytes >= jobBytes || end == len(stale)-1 {
			s.jobs = append(s.jobs, job{path, n, stale[start : end+1], bytes})
			start, bytes = end+1, 0
		}
	}
}

// read hashes the files that the scanner noted.
func (s *scanner) read(options ScanOptions) error {
	var total, files int64
	for _, j := range s.jobs {
		total, files = total+j.bytes, files+int64(len(j.indexes))
	}
	// If there is much to read, it pays to wait for the clock's tick and to check the mappings. The stamps can
	// then be trusted, and the next scan need not read these files again.
	if s.recent.Load() {
		time.Sleep(tick)
	}
	if s.recent.Load() || !s.mappings.done && (total > bufferSize || files > jobFiles || files > 0 && (options.Depth == Full || s.linked.Load())) {
		s.mappings = s.checkMappings(options)
	}
	if len(s.jobs) == 1 {
		return s.run(s.ctx, s.jobs[0], options.Blobs)
	}
	var done atomic.Int64
	group, ctx := errgroup.WithContext(s.ctx)
	group.SetLimit(workers())
	for _, j := range s.jobs {
		group.Go(func() error {
			err := s.run(ctx, j, options.Blobs)
			if options.Progress != nil && err == nil {
				options.Progress(done.Add(j.bytes), total)
			}
			return err
		})
	}
	return group.Wait()
}

func (s *scanner) run(ctx context.Context, j job, blobs BlobSink) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	at := cursor{access: s.access}
	defer at.release()
	for _, i := range j.indexes {
		e := &j.node.entries[i]
		path := tree.Join(j.path, e.Name)
		fd, st, err := at.openFile(path)
		if err != nil {
			if errors.Is(err, fs.ErrPermission) {
				s.mu.Lock()
				j.node.hidden = append(j.node.hidden, Hidden{e.Name, Unreadable})
				s.mu.Unlock()
			} else if !gone(err) {
				return pathError("open", path, err)
			}
			*e = tree.Entry{}
			continue
		}
		*e, j.node.slots[i].stamp = entryOf(e.Name, &st), s.stampToKeep(fd, &st)
		e.Hash, e.Size, err = digest(ctx, newSource(fd, &st), e.Size, blobs)
		unix.Close(fd)
		if err != nil {
			return pathError("read", path, err)
		}
	}
	return nil
}

// stampToKeep returns the stamp for an open file that is about to be read. It is zero if the file could change and
// keep its stamp: see [mappingCheck].
func (s *scanner) stampToKeep(fd int, st *unix.Stat_t) stamp {
	if !s.mappings.done {
		return stamp{}
	}
	// A hidden process does not show its mappings, but the kernel still tells whether anybody can write to the file.
	maybeMapped := s.mappings.held.Hidden && hasWriter(fd)
	s.mu.Lock()
	defer s.mu.Unlock()
	if maybeMapped {
		s.maybeMapped[st.Ino] = true
	} else {
		delete(s.maybeMapped, st.Ino)
	}
	if maybeMapped || s.mappings.held.Mapped.Has(st.Ino) {
		return stamp{}
	}
	return stampOf(st).trusted(s.mappings.at)
}

func (c *cursor) openFile(path string) (int, unix.Stat_t, error) {
	dir, name, err := c.parent(path)
	if err != nil {
		return -1, unix.Stat_t{}, err
	}
	return c.file(dir, name)
}

// digest hashes at most size bytes, so that it ends though the file grows, and returns how many.
func digest(ctx context.Context, r io.Reader, size int64, blobs BlobSink) (hash tree.Hash, n int64, err error) {
	if blobs != nil {
		return blobs(ctx, io.LimitReader(r, size), size)
	}
	buf := getScanBuffer()
	defer scanBuffers.Put(buf)
	sum := sha256.New()
	for {
		got, err := io.ReadFull(r, buf[:min(size-n, scanBufferSize)])
		ended := errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
		if err != nil && !ended {
			return hash, 0, err
		}
		n += int64(got)
		sum.Write(buf[:got])
		if ended || n == size || ctx.Err() != nil {
			sum.Sum(hash[:0])
			return hash, n, ctx.Err()
		}
	}
}

// A Visitor is given an entry, with the content if it is a file. The content may end before e.Size.
type Visitor func(path string, e tree.Entry, content io.Reader) error

// Files visits the files at paths in order: as the scan saw them if they are in its spool, and else as
// they are now. One that has gone has the zero entry.
func (s *Snapshot) Files(ctx context.Context, paths []string, visit Visitor) error {
	return s.index.withCursor(ctx, func(at *cursor) error {
		for _, path := range paths {
			dir, name := tree.Split(path)
			spooled, err := s.spool.visit(path, s.tree(dir).Find(name), visit)
			if !spooled {
				err = at.visitFile(path, visit)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// Export visits all that is at and beneath paths now, whatever the rules say, a folder before its
// content. It passes over what it cannot read.
func (x *Index) Export(ctx context.Context, paths []string, visit Visitor) error {
	return x.withCursor(ctx, func(at *cursor) error {
		for _, path := range paths {
			if err := at.export(ctx, path, visit); err != nil {
				return err
			}
		}
		return nil
	})
}

func (x *Index) withCursor(ctx context.Context, use func(*cursor) error) error {
	if err := x.lock(ctx); err != nil {
		return err
	}
	defer x.unlock()
	a, _, err := x.open(toRead)
	if err != nil {
		return err
	}
	defer a.close()
	at := cursor{access: a}
	defer at.release()
	return use(&at)
}

func (c *cursor) visitFile(path string, visit Visitor) error {
	if !tree.ValidPath(path) {
		return pathError("open", path, fs.ErrInvalid)
	}
	fd, st, err := c.openFile(path)
	if gone(err) || errors.Is(err, fs.ErrPermission) {
		return visit(path, tree.Entry{}, nil)
	}
	if err != nil {
		return pathError("open", path, err)
	}
	defer unix.Close(fd)
	_, name := tree.Split(path)
	return visit(path, entryOf(name, &st), newSource(fd, &st))
}

func (c *cursor) export(ctx context.Context, path string, visit Visitor) error {
	if err := ctx.Err(); err != nil || !tree.ValidPath(path) {
		return err
	}
	e, names, err := c.describe(path)
	switch {
	case gone(err) || errors.Is(err, fs.ErrPermission) || err == nil && !e.Exists():
		return nil
	case err != nil:
		return pathError("copy", path, err)
	case e.Kind == tree.File:
		return c.visitFile(path, func(path string, e tree.Entry, content io.Reader) error {
			if !e.Exists() {
				return nil
			}
			return visit(path, e, content)
		})
	}
	err = visit(path, e, nil)
	for i := 0; i < len(names) && err == nil; i++ {
		err = c.export(ctx, tree.Join(path, names[i]), visit)
	}
	return err
}

// describe returns the entry at path, without a hash, and the names in it if it is a folder.
func (c *cursor) describe(path string) (e tree.Entry, names []string, err error) {
	dir, name, err := c.parent(path)
	if err != nil {
		return e, nil, err
	}
	st, err := statAt(dir, name)
	if err != nil {
		return e, nil, err
	}
	e = entryOf(name, &st)
	switch e.Kind {
	case tree.Link:
		e.Target, err = readLink(dir, name)
	case tree.Dir:
		var fd int
		if fd, err = c.subdir(dir, name, e.Mode); err == nil {
			names, err = readNames(fd, 0)
			unix.Close(fd)
		}
	default:
	}
	return e, names, err
}

// A source reads a file that was just opened, up to the size that it had then. It returns the holes of a sparse
// file as zeros without reading them. [writeContent] recognises a source, and lets the kernel copy it.
type source struct {
	fd     int
	left   int64
	sparse bool

	// These are for a sparse file: what lies before holeEnd is a hole, and from there to dataEnd is data.
	offset, holeEnd, dataEnd int64
}

func newSource(fd int, st *unix.Stat_t) *source {
	return &source{fd: fd, left: st.Size, sparse: sparse(st)}
}

// sparse reports whether a file has enough holes to be worth looking for.
func sparse(st *unix.Stat_t) bool { return st.Size-st.Blocks*512 > max(bufferSize/2, st.Size/16) }

func (s *source) Read(p []byte) (n int, err error) {
	if s.left == 0 {
		return 0, io.EOF
	}
	p = p[:min(int64(len(p)), s.left)]
	if s.sparse && s.offset >= s.dataEnd {
		if err := s.findData(); err != nil {
			return 0, err
		}
	}
	switch {
	case !s.sparse:
		n, err = descriptor(s.fd).Read(p)
	case s.offset < s.holeEnd:
		n = int(min(int64(len(p)), s.holeEnd-s.offset))
		clear(p[:n])
	default:
		n, err = descriptor(s.fd).Read(p[:min(int64(len(p)), s.dataEnd-s.offset)])
	}
	s.left, s.offset = s.left-int64(n), s.offset+int64(n)
	return n, err
}

// findData leaves the descriptor at the next data. It gives [io.EOF] at the end of the file.
func (s *source) findData() (err error) {
	s.holeEnd, err = unix.Seek(s.fd, s.offset, unix.SEEK_DATA)
	if err == nil {
		s.dataEnd, err = unix.Seek(s.fd, s.holeEnd, unix.SEEK_HOLE)
	}
	switch {
	case errors.Is(err, unix.ENXIO): // No data follows.
		s.holeEnd, err = unix.Seek(s.fd, 0, io.SeekEnd)
		s.dataEnd = s.holeEnd
		if err == nil && s.holeEnd <= s.offset {
			return io.EOF
		}
		return err
	case err != nil: // The file system does not tell its holes.
		s.sparse, s.holeEnd = false, s.offset
	}
	_, err = unix.Seek(s.fd, s.holeEnd, io.SeekStart)
	return err
}
