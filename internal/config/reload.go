package config

import (
	"os"
	"path/filepath"
	"slices"
	"sync"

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
