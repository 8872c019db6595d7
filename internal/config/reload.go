package config

import (
	"slices"
	"sync"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/fileid"
)

// A Reloader follows the configuration's files, and the project's folder when that moves. It is safe for parallel use and owns no goroutine.
type Reloader struct {
	mu      sync.Mutex
	places  Places
	sighted sighting
	inputs  *inputs
	current *Loaded
	err     error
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
		switch gone := r.sighted.atPath == (fileid.ID{}); {
		case gone && slices.ContainsFunc(r.current.Files, func(f File) bool { return f.Role == RoleProject }):
			err = errs.NotFound.Errorf("%s was moved or deleted; run any sandbox-mcp command where it is now, and this server follows", r.places.Project)
		case gone && err == nil:
			loaded.ProjectID, loaded.SourceID = r.current.ProjectID, r.current.SourceID
		case moved && err != nil:
			r.current = nil // The last one would lead to the wrong folder.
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
