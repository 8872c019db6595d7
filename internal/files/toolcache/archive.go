package toolcache

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// An archive is a tar stream with absolute names. After each cache comes an entry of one of these types, with its name.
const (
	typeWhole   = 'Y'
	typeLeftOut = 'Z'
)

// Pack writes those of the caches that [Choose] takes, for [Unpack].
func Pack(to io.Writer, caches []*Cache) error {
	out := tar.NewWriter(to)
	chosen, left := Choose(caches)
	for _, c := range chosen {
		end := &tar.Header{Typeflag: typeWhole, Name: c.Name}
		if c.pack(out) != nil { // If the stream has failed, the next write says so.
			end.Typeflag = typeLeftOut
		}
		if err := out.WriteHeader(end); err != nil {
			return err
		}
	}
	for _, name := range left {
		if err := out.WriteHeader(&tar.Header{Typeflag: typeLeftOut, Name: name}); err != nil {
			return err
		}
	}
	return out.Close()
}

func (c *Cache) pack(out *tar.Writer) error {
	for _, e := range c.entries {
		header := &tar.Header{Name: path.Join(c.Name, e.path), Mode: int64(e.info.Mode().Perm()), ModTime: e.info.ModTime(), Format: tar.FormatPAX}
		var err error
		switch e.info.Mode().Type() {
		case fs.ModeDir:
			header.Typeflag = tar.TypeDir
			err = out.WriteHeader(header)
		case fs.ModeSymlink:
			header.Typeflag = tar.TypeSymlink
			if header.Linkname, err = c.Root.Readlink(e.path); err == nil {
				err = out.WriteHeader(header)
			}
		case 0:
			header.Typeflag, header.Size = tar.TypeReg, e.info.Size()
			err = e.read(c.Root, e.path, func(file *os.File) error {
				if err := out.WriteHeader(header); err != nil {
					return err
				}
				// A file that has shrunk is padded, so that the archive can go on. The check after this notices it.
				_, err := io.CopyN(out, io.MultiReader(file, zeros{}), header.Size)
				return err
			})
		}
		if err != nil {
			return err
		}
	}
	return c.checkFolders()
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// Unpack adds an archive's files to the caches at these paths, and keeps the files that are there. It is for a new
// sandbox, inside it. It names the caches that were left out, and takes back what it added to those.
func Unpack(from io.Reader, caches []string) (left []string, _ error) {
	in := tar.NewReader(from)
	var added []*tar.Header // to the current cache
	var failure error
	for {
		header, err := in.Next()
		switch {
		case errors.Is(err, io.EOF):
			takeBack(added)
			return left, nil
		case err != nil:
			takeBack(added)
			return left, err
		case header.Typeflag == typeWhole && failure == nil:
			for _, h := range slices.Backward(added) {
				if h.Typeflag == tar.TypeDir {
					_ = setAttributes(h.Name, fs.FileMode(h.Mode), h.ModTime) // It stays private to its owner.
				}
			}
			added = nil
		case header.Typeflag == typeWhole || header.Typeflag == typeLeftOut:
			takeBack(added)
			left, added, failure = append(left, header.Name), nil, nil
		case failure == nil:
			if failure = put(header, in, caches); errors.Is(failure, fs.ErrExist) {
				failure = nil
			} else if !errors.Is(failure, fs.ErrInvalid) {
				added = append(added, header)
			}
		}
	}
}

func put(header *tar.Header, content io.Reader, caches []string) error {
	name := header.Name
	if name != path.Clean(name) || !slices.ContainsFunc(caches, func(dir string) bool { return strings.HasPrefix(name+"/", dir+"/") }) {
		return fs.ErrInvalid
	}
	switch header.Typeflag {
	case tar.TypeDir:
		if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			return err
		}
		return os.Mkdir(name, 0o700)
	case tar.TypeSymlink:
		return os.Symlink(header.Linkname, name)
	}
	return writeFile(name, content, fs.FileMode(header.Mode), header.ModTime)
}

func takeBack(added []*tar.Header) {
	for _, header := range slices.Backward(added) {
		_ = os.Remove(header.Name) // The last may never have been made.
	}
}
