package config

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/fileid"
)

// A Reloader loads the configuration again when its files change, and follows the project's folder when that moves.
// It is safe for parallel use and owns no goroutine.
type Reloader struct {
	mu         sync.Mutex
	places     Places
	lastStatus projectStatus
	inputs     *inputs
	current    *Loaded
	err        error
}

// NewReloader returns a reloader that has read nothing yet.
func NewReloader(places Places) *Reloader { return &Reloader{places: places} }

// Current returns the configuration as the files stand now. While they do not change it costs a few
// stats and returns the same pointer. If they no longer load it returns the last configuration that
// did, with Stale set. It fails only while none has ever loaded.
func (r *Reloader) Current() (*Loaded, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	moved := r.follow()
	if !moved && r.inputs != nil && !r.inputs.changed() {
		return r.current, r.err
	}
	r.inputs = &inputs{}
	loaded, err := load(r.places, r.inputs)
	if r.current != nil && !r.places.Team {
		switch gone := r.lastStatus.atPath == (fileid.ID{}); {
		case gone && slices.ContainsFunc(r.current.Files, func(f File) bool { return f.Role == RoleProject }):
			err = errs.NotFound.Errorf("%s was moved or deleted; run any sandbox-mcp command where it is now, and this server follows", r.places.Project)
		case gone && err == nil:
			loaded.ProjectID, loaded.SourceID = r.current.ProjectID, r.current.SourceID
		case moved && err != nil:
			r.current = nil // The last good configuration names the old folder.
		}
	}
	if err != nil && r.current != nil {
		last := *r.current
		last.Stale = "The configuration no longer loads, so the last good one stays in force: " + err.Error()
		loaded, err = &last, nil
	}
	r.current, r.err = loaded, err
	return loaded, err
}

// A projectStatus is what a [Reloader] last saw of the project's folder and of the list of projects.
type projectStatus struct {
	folder fileid.ID // the one that it follows
	atPath fileid.ID // what is at the project's path, which is zero while that is gone
	list   stamp
}

// follow updates places if the project's folder has moved, and reports whether the configuration must be loaded
// again. While nothing changes it costs two stats.
func (r *Reloader) follow() (changed bool) {
	last, places := r.lastStatus, r.places
	now := projectStatus{folder: last.folder, atPath: fileid.Of(places.Project), list: stampOf(places.knownFile())}
	// A team's server does not follow its folder: a new folder at that path is a new deployment.
	if now == last || places.Team {
		return false
	}
	known := places.KnownProjects()
	if last.folder != (fileid.ID{}) && !last.folder.IsAt(places.Project) {
		if path := r.findProject(known); path != "" {
			r.places.Project, r.places.ConfigFile = path, Rebase(places.ConfigFile, places.Project, path)
			now.atPath = fileid.Of(path)
		}
	}
	if now.atPath != (fileid.ID{}) {
		now.folder = now.atPath
	}
	r.lastStatus = now
	if r.current == nil || r.places != places || now.atPath != last.atPath {
		return true
	}
	ids := *r.current
	ids.ProjectID, _ = known.Identify(places.Project)
	ids.identifySource(known)
	return ids.ProjectID != r.current.ProjectID || ids.SourceID != r.current.SourceID
}

// findProject returns where the project's folder went, or "".
func (r *Reloader) findProject(known KnownProjects) string {
	// If this process was started inside the project, its working folder has moved with it.
	if work, err := os.Getwd(); err == nil {
		for work, _ = filepath.EvalSymlinks(work); filepath.IsAbs(work) && work != "/"; work = filepath.Dir(work) {
			if fileid.Of(work) == r.lastStatus.folder {
				return work
			}
		}
	}
	if r.current != nil {
		if k := known.Get(r.current.ProjectID); k.Folder.IsAt(k.Path) {
			return k.Path
		}
	}
	return r.lastStatus.folder.FindFolder(r.places.Project)
}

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
