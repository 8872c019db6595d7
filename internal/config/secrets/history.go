package secrets

import (
	"slices"
	"sync"
)

const (
	maxFormer      = 256
	maxFormerBytes = 1 << 20
)

// A History keeps the present values of some secrets, and the newest of their former ones. It is safe for
// parallel use, and its zero value is ready.
type History struct {
	mu     sync.Mutex
	values []string // the one seen last comes first
}

// Add notes the present values, and returns them with the former ones.
func (h *History) Add(present []string) []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	sorted := slices.Sorted(slices.Values(present))
	values, room := slices.Clone(present), maxFormerBytes
	for _, former := range h.values {
		_, still := slices.BinarySearch(sorted, former)
		if len(values) < len(present)+maxFormer && len(former) <= room && !still {
			values, room = append(values, former), room-len(former)
		}
	}
	h.values = values
	return slices.Clone(values)
}

// Values returns the present and the former values.
func (h *History) Values() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.values)
}
