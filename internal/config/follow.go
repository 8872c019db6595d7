package config

import (
	"os"
	"path/filepath"

	"sandbox-mcp/internal/support/fileid"
)

// A sighting is what a [Reloader] last saw of the project's folder and of the list of projects.
type sighting struct {
	folder fileid.ID // the one that it follows
	atPath fileid.ID // what is at the project's path, which is zero while that is gone
	list   stamp
}

// follow keeps places with the project's folder when that moves, and reports whether the configuration must
// be loaded again. While nothing changes it costs two stats.
func (r *Reloader) follow() (changed bool) {
	last, places := r.sighted, r.places
	now := sighting{folder: last.folder, atPath: fileid.Of(places.Project), list: stampOf(places.knownFile())}
	// The users of a team's server are not told of its folder, and a new one there is a new deployment.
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
	r.sighted = now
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
	// The current folder moves with it.
	if work, err := os.Getwd(); err == nil {
		for work, _ = filepath.EvalSymlinks(work); filepath.IsAbs(work) && work != "/"; work = filepath.Dir(work) {
			if fileid.Of(work) == r.sighted.folder {
				return work
			}
		}
	}
	if r.current != nil {
		if k := known.Get(r.current.ProjectID); k.Folder.IsAt(k.Path) {
			return k.Path
		}
	}
	return r.sighted.folder.FindFolder(r.places.Project)
}
