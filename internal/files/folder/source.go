package folder

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"
)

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
