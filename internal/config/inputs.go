package config

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/support/errs"
)

// racyWindow covers the coarsest clock of a file system. A file that changed this shortly before it
// was read can change again and keep its times, so until then its content is compared too.
const racyWindow = 2 * time.Second

// content is a file that was read.
type content struct {
	path   string
	raw    []byte
	parsed *document
}

func (c *content) document() (doc *document, err error) {
	if c.parsed == nil {
		c.parsed, err = parseDocument(c.path, c.raw)
	}
	return c.parsed, err
}

// inputs remembers every path that a load looked at, present or not, to tell cheaply when to load again.
type inputs struct{ seen []input }

type input struct {
	path    string
	stamp   stamp
	digest  string // "" if it could not be read
	checked time.Time
}

// A stamp is what stat says of a file. It is zero for a missing one.
type stamp struct {
	inode             uint64
	size              int64
	modified, changed int64
}

func stampOf(path string) stamp {
	var st unix.Stat_t
	if unix.Stat(path, &st) != nil {
		return stamp{}
	}
	return stamp{inode: st.Ino, size: st.Size, modified: st.Mtim.Nano(), changed: st.Ctim.Nano()}
}

// note records a path and its stamp. Call it before reading the file, so that a write in between shows as a change.
func (in *inputs) note(path string) *input {
	in.seen = append(in.seen, input{path: path, checked: time.Now(), stamp: stampOf(path)})
	return &in.seen[len(in.seen)-1]
}

// read returns a file's content, or nil if there is no such file.
func (in *inputs) read(path string) (*content, error) {
	seen := in.note(path)
	raw, err := readRegular(path, maxFileBytes)
	switch {
	case errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR):
		// A broken link is an error. If it counted as no file, moving one's dotfiles would silently replace the
		// user's policy by the starter policy.
		for _, link := range []string{path, filepath.Dir(path)} {
			if target, err := os.Readlink(link); err == nil && stampOf(link) == (stamp{}) {
				return nil, errs.InvalidArgument.Errorf("%s is a link to %s, which does not exist; mend the link, or remove it", link, target)
			}
		}
		return nil, nil
	case errors.Is(err, errs.LimitExceeded):
		return nil, errs.LimitExceeded.Errorf("%w for a configuration file; make it smaller", err)
	case err != nil:
		return nil, errs.InvalidArgument.Errorf("read the configuration: %w; make it a readable file, or remove it", err)
	}
	seen.digest = digestOf(raw)
	return &content{path: path, raw: raw}, nil
}

// digest returns [digestFile] of a path, and records the path as an input.
func (in *inputs) digest(path string) string {
	seen := in.note(path)
	seen.digest = digestFile(path)
	return seen.digest
}

func (in *inputs) changed() bool {
	now := time.Now()
	for i := range in.seen {
		seen := &in.seen[i]
		if stampOf(seen.path) != seen.stamp {
			return true
		}
		if seen.digest != "" && seen.checked.Sub(time.Unix(0, seen.stamp.changed)).Abs() < racyWindow {
			if digestFile(seen.path) != seen.digest {
				return true
			}
			seen.checked = now
		}
	}
	return false
}

func digestOf(raw []byte) string {
	sum := sha256.Sum256(raw)
	return hex.EncodeToString(sum[:])
}

// digestFile returns the digest of a regular file, or "" if none can be read there.
func digestFile(path string) string {
	file, err := openRegular(path)
	if err != nil {
		return ""
	}
	defer file.Close()
	hash := sha256.New()
	if _, err := io.Copy(hash, file); err != nil {
		return ""
	}
	return hex.EncodeToString(hash.Sum(nil))
}
