package config

import "sync"

// A Reloader follows the configuration's files. It is safe for parallel use and owns no goroutine.
type Reloader struct {
	places Places

	mu      sync.Mutex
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
	if r.inputs != nil && !r.inputs.changed() {
		return r.current, r.err
	}
	r.inputs = &inputs{}
	loaded, err := load(r.places, r.inputs)
	if err != nil && r.current != nil {
		last := *r.current
		last.Stale = "The configuration no longer loads, so the last good one stays in force: " + err.Error()
		loaded, err = &last, nil
	}
	r.current, r.err = loaded, err
	return loaded, err
}
