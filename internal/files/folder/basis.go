package folder

import (
	"crypto/sha256"
	"errors"
	"io"
	"io/fs"
	"os"

	"sandbox-mcp/internal/files/tree"
)

// AddFrom is [Editor.Add] for a file that is put together from parts of one in the folder, its basis. Assemble returns
// the content, given that file. If the result is not what the op says, the basis has changed, which is a [ChangedError].
func (e *Editor) AddFrom(op Op, basis string, assemble func(io.ReaderAt) io.Reader) error {
	if !tree.ValidPath(basis) {
		return pathError("open", basis, fs.ErrInvalid)
	}
	at := cursor{access: e.access}
	defer at.release()
	fd, _, err := at.openFile(basis)
	if gone(err) {
		return changed(basis)
	} else if err != nil {
		return pathError("open", basis, err)
	}
	file := os.NewFile(uintptr(fd), basis)
	defer file.Close()
	sum := sha256.New()
	err = e.Add(op, io.TeeReader(assemble(file), sum))
	if errors.Is(err, io.ErrUnexpectedEOF) || err == nil && tree.Hash(sum.Sum(nil)) != op.New.Hash {
		return changed(basis)
	}
	return err
}
