package record

import "slices"

// An Identity says which packs and environments are a store's own.
type Identity struct {
	ID string `json:"id"`
	// Earlier are the ids that the store had before, the oldest first.
	Earlier []string `json:"earlier,omitempty"`
	// Copy says that what the earlier ids made belongs to another store, the original.
	Copy bool `json:"copy,omitempty"`

	// Place says where the store is, for one that is later made anew there. A copy has none.
	Place string `json:"-"`
	// Embedded says that the database is in the state folder.
	Embedded bool `json:"-"`
	// SharesPacks says that a copy uses the same packs as its original.
	SharesPacks bool `json:"-"`
}

// Owns reports whether what was made under an id is this store's.
func (i Identity) Owns(id string) bool { return slices.Contains(i.Owned(), id) }

// Owned returns the ids under which this store made what it owns.
func (i Identity) Owned() []string {
	if i.Copy {
		return []string{i.ID}
	}
	return append(slices.Clone(i.Earlier), i.ID)
}
