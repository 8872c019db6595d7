package gitrepo

import (
	"bufio"
	"bytes"
	"compress/zlib"
	"context"
	"crypto/sha1" //nolint:gosec // Git names objects with it.
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// maxInMemory is the size from which an object is read through a temporary file.
const maxInMemory = 32 << 20

// An objectStore reads a repository of the project together with a quarantine, which is a temporary folder for the
// sandbox's objects and for those made here. The repository itself is not written.
//
// It presents git's trees and blobs as a [merge.Batch], so that commits are merged and compared by the same code as
// files. A [tree.Hash] is then git's object name, padded with zeros.
type objectStore struct {
	git        git    // sees the quarantine
	home       string // the repository's own folder of objects
	quarantine string
	nameSize   int // in bytes

	sizes, contents *catFile
	trees           map[tree.Hash]tree.Tree
}

func openObjects(ctx context.Context, checkout string) (*objectStore, error) {
	plain := inProject(checkout).with("GIT_NO_REPLACE_OBJECTS=1", "GIT_LITERAL_PATHSPECS=1")
	out, err := plain.run(ctx, "rev-parse", "--show-object-format", "--git-path", "objects")
	if err != nil {
		return nil, err
	}
	format, home, _ := strings.Cut(out, "\n")
	o := &objectStore{home: resolved(pathIn(checkout, home)), nameSize: sha1.Size, trees: map[tree.Hash]tree.Tree{}}
	if format == "sha256" {
		o.nameSize = sha256.Size
	}
	sweepQuarantines()
	if o.quarantine, err = os.MkdirTemp("", quarantinePrefix); err != nil {
		return nil, err
	}
	o.git = plain.with("GIT_OBJECT_DIRECTORY="+o.quarantine, "GIT_ALTERNATE_OBJECT_DIRECTORIES="+strconv.Quote(o.home))
	o.sizes, o.contents = &catFile{git: o.git, mode: "--batch-check"}, &catFile{git: o.git, mode: "--batch"}
	if err := os.Mkdir(filepath.Join(o.quarantine, "pack"), 0o700); err != nil {
		o.close()
		return nil, err
	}
	return o, nil
}

const quarantinePrefix = "sandbox-mcp-git-"

// sweepQuarantines removes those that killed processes left. No operation lasts a day.
var sweepQuarantines = sync.OnceFunc(func() {
	left, _ := filepath.Glob(filepath.Join(os.TempDir(), quarantinePrefix+"*"))
	for _, path := range left {
		if info, err := os.Lstat(path); err == nil && time.Since(info.ModTime()) > 24*time.Hour {
			_ = os.RemoveAll(path) // Another user's stays.
		}
	}
})

func (o *objectStore) close() {
	o.sizes.close()
	o.contents.close()
	_ = os.RemoveAll(o.quarantine)
}

// A catFile is a git cat-file process, which is started when it is first needed.
type catFile struct {
	git     git
	mode    string
	in      io.WriteCloser
	out     *bufio.Reader
	stop    context.CancelFunc
	stopped func() error
}

// A header describes an object. Its kind is "" if there is none.
type header struct {
	kind string
	size int64
}

func (c *catFile) ask(ctx context.Context, names ...string) error {
	if c.in == nil {
		ctx, stop := context.WithCancel(ctx)
		cmd := c.git.command(ctx, "cat-file", c.mode)
		in, errIn := cmd.StdinPipe()
		out, errOut := cmd.StdoutPipe()
		if err := errors.Join(errIn, errOut, cmd.Start()); err != nil {
			stop()
			return err
		}
		c.in, c.out, c.stop, c.stopped = in, bufio.NewReader(out), stop, cmd.Wait
	}
	_, err := io.WriteString(c.in, lines(names))
	return err
}

func (c *catFile) answer() (header, error) {
	line, err := c.out.ReadString('\n')
	if err != nil {
		return header{}, errs.Unavailable.Errorf("git could not read the project's objects; run `git fsck` there: %w", err)
	}
	fields := strings.Fields(line)
	if len(fields) != 3 {
		return header{}, nil
	}
	size, err := strconv.ParseInt(fields[2], 10, 64)
	return header{fields[1], size}, err
}

func (c *catFile) close() {
	if c.in != nil {
		c.stop()
		_ = c.stopped()
		c.in = nil
	}
}

func lines(words []string) string {
	if len(words) == 0 {
		return ""
	}
	return strings.Join(words, "\n") + "\n"
}

// headers describes each of the objects.
func (o *objectStore) headers(ctx context.Context, names []string) ([]header, error) {
	const fitsInPipe = 100
	found := make([]header, 0, len(names))
	for some := range slices.Chunk(names, fitsInPipe) {
		if err := o.sizes.ask(ctx, some...); err != nil {
			return nil, err
		}
		for range some {
			h, err := o.sizes.answer()
			if err != nil {
				return nil, err
			}
			found = append(found, h)
		}
	}
	return found, nil
}

// open streams an object of one kind.
func (o *objectStore) open(ctx context.Context, kind, name string) (io.ReadCloser, error) {
	if err := o.contents.ask(ctx, name); err != nil {
		return nil, err
	}
	h, err := o.contents.answer()
	if err != nil {
		return nil, err
	}
	if h.kind != kind || h.size > maxInMemory && kind != "blob" {
		o.contents.close()
		return nil, errs.Unavailable.Errorf("git has no %s %s in the project or the sandbox; in a partial or shallow clone, fetch it first", kind, name)
	}
	if h.size <= maxInMemory {
		data := make([]byte, h.size+1) // A newline follows.
		_, err := io.ReadFull(o.contents.out, data)
		return io.NopCloser(bytes.NewReader(data[:h.size])), err
	}
	file, err := os.CreateTemp(o.quarantine, "large")
	if err != nil {
		return nil, err
	}
	_, errCopy := io.CopyN(file, o.contents.out, h.size)
	_, errEnd := o.contents.out.Discard(1)
	_, errSeek := file.Seek(0, io.SeekStart)
	if err := errors.Join(errCopy, errEnd, errSeek, os.Remove(file.Name())); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func (o *objectStore) read(ctx context.Context, kind, name string) ([]byte, error) {
	content, err := o.open(ctx, kind, name)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	return io.ReadAll(io.LimitReader(content, maxInMemory))
}

// hasher returns a hash that has been fed the header of an object.
func (o *objectStore) hasher(kind string, size int64) hash.Hash {
	sum := sha1.New() //nolint:gosec // Git's choice.
	if o.nameSize == sha256.Size {
		sum = sha256.New()
	}
	fmt.Fprintf(sum, "%s %d\x00", kind, size)
	return sum
}

func (o *objectStore) nameFor(kind string, data []byte) string {
	sum := o.hasher(kind, int64(len(data)))
	sum.Write(data)
	return hex.EncodeToString(sum.Sum(nil))
}

// write adds an object to the quarantine.
func (o *objectStore) write(kind string, data []byte) (string, error) {
	var packed bytes.Buffer
	to, _ := zlib.NewWriterLevel(&packed, zlib.NoCompression) // The level is valid.
	fmt.Fprintf(to, "%s %d\x00%s", kind, len(data), data)
	name := o.nameFor(kind, data)
	dir := filepath.Join(o.quarantine, name[:2])
	return name, errors.Join(to.Close(), os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, name[2:]), packed.Bytes(), 0o600))
}

// padded turns an object's name into a [tree.Hash].
func padded(name string) (h tree.Hash) {
	_, _ = hex.Decode(h[:], []byte(name)) // Names are checked where they come in.
	return h
}

func (o *objectStore) name(h tree.Hash) string {
	if h == tree.Empty {
		return o.nameFor("tree", nil)
	}
	return hex.EncodeToString(h[:o.nameSize])
}

// treeHash is padded for the name of a tree. Git's empty tree becomes [tree.Empty].
func (o *objectStore) treeHash(name string) tree.Hash {
	if name == o.name(tree.Empty) {
		return tree.Empty
	}
	return padded(name)
}

// The modes of git's entries.
const (
	modeFile       = "100644"
	modeExecutable = "100755"
	modeLink       = "120000"
	modeFolder     = "40000"
	modeSubmodule  = "160000"
)

// A submodule's commit shows as a link with this text and the commit's name, as in git's patches.
const submodulePrefix = "Subproject commit "

func isSubmodule(e tree.Entry) bool { return e.Kind == tree.Link && e.Mode != 0 }

// entry returns the tree entry for one of git's modes and objects.
func (o *objectStore) entry(ctx context.Context, mode, name string, size int64) (tree.Entry, error) {
	const maxTarget = 4096
	switch mode = canonical(mode); mode {
	case modeFolder:
		return tree.Entry{Kind: tree.Dir, Mode: 0o755, Hash: o.treeHash(name)}, nil
	case modeSubmodule:
		return tree.Entry{Kind: tree.Link, Mode: 0o755, Target: submodulePrefix + name}, nil
	case modeLink:
		if size > maxTarget {
			return tree.Entry{}, errs.LimitExceeded.Errorf("git's link %s is longer than any path", name)
		}
		target, err := o.read(ctx, "blob", name)
		return tree.Entry{Kind: tree.Link, Target: string(target)}, err
	case modeExecutable:
		return tree.Entry{Kind: tree.File, Mode: 0o755, Hash: padded(name), Size: size}, nil
	default:
		return tree.Entry{Kind: tree.File, Mode: 0o644, Hash: padded(name), Size: size}, nil
	}
}

// canonical returns the standard mode that git treats a mode as.
func canonical(mode string) string {
	bits, _ := strconv.ParseUint(mode, 8, 32)
	switch kind := bits & unix.S_IFMT; {
	case kind == unix.S_IFDIR:
		return modeFolder
	case kind == unix.S_IFLNK:
		return modeLink
	case kind != unix.S_IFREG:
		return modeSubmodule
	case bits&0o100 != 0:
		return modeExecutable
	default:
		return modeFile
	}
}

// modeAndName is the reverse of entry.
func (o *objectStore) modeAndName(e tree.Entry) (mode, name string) {
	switch {
	case e.Kind == tree.Dir:
		return modeFolder, o.name(e.Hash)
	case isSubmodule(e):
		return modeSubmodule, strings.TrimPrefix(e.Target, submodulePrefix)
	case e.Kind == tree.Link:
		return modeLink, o.nameFor("blob", []byte(e.Target))
	case executable(e):
		return modeExecutable, o.name(e.Hash)
	default:
		return modeFile, o.name(e.Hash)
	}
}

func executable(e tree.Entry) bool { return e.Mode&0o100 != 0 }

// Tree lists one of git's trees. A folder in it has no size or count.
func (o *objectStore) Tree(ctx context.Context, h tree.Hash) (tree.Tree, error) {
	if listing, ok := o.trees[h]; ok {
		return listing, nil
	}
	data, err := o.read(ctx, "tree", o.name(h))
	if err != nil {
		return nil, err
	}
	var modes, names, objects []string
	for len(data) > 0 {
		head, rest, _ := bytes.Cut(data, []byte{0})
		mode, name, _ := strings.Cut(string(head), " ")
		if len(rest) < o.nameSize || !tree.ValidName(name) {
			return nil, errs.Corrupt.Errorf("git's tree %s is malformed", o.name(h))
		}
		modes, names, objects = append(modes, mode), append(names, name), append(objects, hex.EncodeToString(rest[:o.nameSize]))
		data = rest[o.nameSize:]
	}
	headers, err := o.headers(ctx, objects)
	if err != nil {
		return nil, err
	}
	listing := make(tree.Tree, len(names))
	for i := range listing {
		if listing[i], err = o.entry(ctx, modes[i], objects[i], headers[i].size); err != nil {
			return nil, err
		}
		listing[i].Name = names[i]
	}
	slices.SortFunc(listing, func(a, b tree.Entry) int { return strings.Compare(a.Name, b.Name) })
	o.trees[h] = listing
	return listing, nil
}

// PutTree leaves out empty folders, as git does.
func (o *objectStore) PutTree(_ context.Context, listing tree.Tree) (tree.Hash, error) {
	listing = slices.DeleteFunc(slices.Clone(listing), func(e tree.Entry) bool { return e.Kind == tree.Dir && e.Hash == tree.Empty })
	order := func(e tree.Entry) string {
		if e.Kind == tree.Dir {
			return e.Name + "/"
		}
		return e.Name
	}
	slices.SortFunc(listing, func(a, b tree.Entry) int { return strings.Compare(order(a), order(b)) })
	var data []byte
	for _, e := range listing {
		mode, name := o.modeAndName(e)
		raw := padded(name)
		data = append(fmt.Appendf(data, "%s %s\x00", mode, e.Name), raw[:o.nameSize]...)
	}
	name, err := o.write("tree", data)
	return o.treeHash(name), err
}

// OpenBlob streams one of git's blobs.
func (o *objectStore) OpenBlob(ctx context.Context, h tree.Hash) (io.ReadCloser, error) {
	return o.open(ctx, "blob", o.name(h))
}

// PutBytes adds a blob.
func (o *objectStore) PutBytes(_ context.Context, data []byte) (tree.Hash, error) {
	name, err := o.write("blob", data)
	return padded(name), err
}
