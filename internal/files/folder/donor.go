package folder

import (
	"io"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
)

// maxDonated is the size up to which a [DonorReader] gives a file. It must hold it whole, to tell that it is unchanged.
const maxDonated = 1 << 20

// A DonorReader reads the files of a [Donor] that are still as its scan saw them. Close it.
type DonorReader struct {
	donor  *Donor
	at     trail
	buffer []byte
}

// Open returns a reader of the donor's files.
func (d *Donor) Open() (*DonorReader, error) {
	a, err := openAccess(d.Path, 0)
	if err != nil {
		return nil, err
	}
	return &DonorReader{donor: d, at: trail{access: a}, buffer: make([]byte, maxDonated)}, nil
}

// Read returns the content of the file that the donor's state has as e at a path, valid until the next call. It reports
// false if the file is large, or has changed.
func (r *DonorReader) Read(path string, e tree.Entry) ([]byte, bool) {
	if e.Size > maxDonated {
		return nil, false
	}
	dir, name, err := r.at.parent(path)
	if err != nil {
		return nil, false
	}
	fd, st, err := r.at.file(dir, name)
	if err != nil {
		return nil, false
	}
	defer unix.Close(fd)
	content := r.buffer[:e.Size]
	_, err = io.ReadFull(descriptor(fd), content)
	return content, err == nil && unix.Fstat(fd, &st) == nil && r.donor.holds(e, &st)
}

// Close releases the folder.
func (r *DonorReader) Close() {
	r.at.release()
	r.at.close()
}
