package install

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"sandbox-mcp/internal/cli/install/splice"
	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/support/atomicfile"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	// maxFile has room for Claude Code's file, which also holds its history.
	maxFile  = 256 << 20
	maxLinks = 40

	privateMode fs.FileMode = 0o600
	sharedMode  fs.FileMode = 0o644
)

// What happens to a [File].
const (
	Unchanged = "unchanged"
	Added     = "added"
	Modified  = "modified"
	Deleted   = "deleted"
)

// A File is one of the client's files, and what the plan does to it.
type File struct {
	Path      string `json:"path"`
	Operation string `json:"operation"`
	// Diff has only the lines that change, since those around them may hold other servers' secrets.
	Diff string `json:"diff,omitempty"`

	target  string // Path, with a link at its end followed
	existed bool
	before  string
	doc     *splice.Document
	receipt receipt
}

func openFile(path string, request Request) (*File, error) {
	f := &File{Path: path, target: followLinks(path)}
	var err error
	if f.before, f.existed, err = readFile(f.target); err != nil {
		return nil, err
	}
	if f.target != path && !f.existed && request.Scope == ScopeProject {
		// A cloned repository could use such a link to have us create any file.
		return nil, errs.InvalidArgument.Errorf("%s is a link to %s, which does not exist; make that file, or remove the link", path, f.target)
	}
	parse := splice.ParseJSON
	if filepath.Ext(path) == ".toml" {
		parse = splice.ParseTOML
	}
	if f.doc, err = parse(f.before); err != nil {
		return nil, errs.InvalidArgument.Errorf("%s does not parse, so it was left as it is: %w; correct it, and try again", path, err)
	}
	f.receipt, err = readReceipt(receiptPath(request.Places, path))
	f.receipt.MadeFile = f.receipt.MadeFile || !f.existed
	return f, err
}

// removeEmpty removes the tables and lists that an install made and that are empty again.
func (f *File) removeEmpty() (err error) {
	for _, path := range slices.Backward(f.receipt.Made) {
		if f.doc.IsEmpty(path) {
			err = errors.Join(err, f.doc.Remove(path))
		}
	}
	return err
}

// isLeftOver reports whether an install made the file, and nothing is left in it.
func (f *File) isLeftOver() bool {
	return f.receipt.MadeFile && f.target == f.Path && strings.Trim(f.doc.String(), "{} \t\r\n") == ""
}

// compare fills in Operation and Diff, once all edits are made.
func (f *File) compare() {
	after := f.doc.String()
	switch {
	case f.existed && f.isLeftOver():
		f.Operation, after = Deleted, ""
	case after == f.before:
		f.Operation = Unchanged
		return
	case f.existed:
		f.Operation = Modified
	default:
		f.Operation = Added
	}
	f.Diff = merge.Unified(f.Path, f.before, after)
}

// commit writes the file. An install writes the receipt first, and a removal deletes it last, so that an
// interruption never leaves a change unrecorded.
func (f *File) commit(request Request) error {
	receipt := receiptPath(request.Places, f.Path)
	if f.Operation != Unchanged {
		if !request.Remove {
			if err := f.receipt.write(receipt); err != nil {
				return err
			}
		}
		if err := f.write(request.Scope); err != nil {
			return err
		}
	}
	if request.Remove {
		if err := os.Remove(receipt); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func (f *File) write(scope string) error {
	// A client that is running rewrites its own file.
	now, exists, err := readFile(f.target)
	if err != nil {
		return err
	}
	if now != f.before || exists != f.existed {
		return errs.Conflict.Errorf("%s changed while it was being edited, so it was left as it is; try again", f.Path)
	}
	switch {
	case f.Operation == Deleted:
		err = os.Remove(f.target)
	case scope == ScopeProject:
		err = replaceFile(f.target, f.doc.String(), sharedMode)
	default:
		err = replaceFile(f.target, f.doc.String(), privateMode)
	}
	if err != nil {
		return errs.Unavailable.Errorf("write %s: %w; make it writable, or copy in the lines that --dry-run shows", f.Path, err)
	}
	return nil
}

// followLinks returns the file that path leads to, which need not exist. A rename onto path itself
// would replace the link, and the user's dotfiles would no longer apply.
func followLinks(path string) string {
	for range maxLinks {
		target, err := os.Readlink(path)
		if err != nil {
			break
		}
		if folder, err := filepath.EvalSymlinks(filepath.Dir(path)); err == nil && !filepath.IsAbs(target) {
			target = filepath.Join(folder, target)
		}
		path = target
	}
	return path
}

func readFile(path string) (content string, exists bool, err error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // a pipe would block
	if errors.Is(err, fs.ErrNotExist) {
		return "", false, nil
	}
	if err != nil {
		return "", false, errs.Unavailable.Errorf("%w; make it readable, and try again", err)
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxFile {
		return "", false, errs.InvalidArgument.Errorf("%s is not a regular file of at most %s; move it away, and try again", path, text.Size(maxFile))
	}
	raw, err := io.ReadAll(file)
	return string(raw), true, err
}

// replaceFile refuses a read-only file, which a rename alone would not.
func replaceFile(path, content string, mode fs.FileMode) error {
	if old, err := os.Stat(path); err == nil && old.Mode().Perm()&0o200 == 0 {
		return errors.New("it is read-only")
	}
	return atomicfile.Replace(path, []byte(content), mode)
}
