// Package checkpoint is the contract of the checkpoint store. Package checkpointtest holds every
// store to it.
//
// Each sandbox has a history: a single chain of immutable checkpoints with a head. A call that
// returned is durable, and a refused call changes nothing. Values are copied on the way in and out,
// except for trees, which are shared and must not be modified.
package checkpoint

import (
	"crypto/rand"
	"strings"
	"time"
	"unicode/utf8"

	"sandbox-mcp/internal/files/tree"
)

// A Reason says why a checkpoint was taken.
type Reason string

// The reasons.
const (
	Automatic Reason = "automatic"
	Named     Reason = "named"
	ForkRoot  Reason = "fork-root"
	Setup     Reason = "setup"
	Initial   Reason = "initial"
	Restore   Reason = "restore"
	Pull      Reason = "pull"
	AutoPull  Reason = "auto-pull"
	Apply     Reason = "apply"
)

// A Checkpoint is an immutable record of a workspace. Its strings, apart from ID, may hold any bytes. The CBOR keys
// of this type and its parts are the stored format: never change or reuse one.
type Checkpoint struct {
	ID             string     `cbor:"-"` // unique across a tenant's histories
	History        string     `cbor:"1,keyasint"`
	Parent         string     `cbor:"2,keyasint,omitempty"` // "" for the first of a history
	CreatedAt      time.Time  `cbor:"-"`                    // kept to the nanosecond, and returned in UTC
	Reason         Reason     `cbor:"4,keyasint"`
	Label          string     `cbor:"5,keyasint,omitempty"`
	Root           tree.Hash  `cbor:"6,keyasint"`            // the files
	Base           tree.Hash  `cbor:"7,keyasint"`            // what project and workspace last had in common; tree.Empty or zero if nothing
	Author         string     `cbor:"8,keyasint,omitempty"`  // an opaque id of the client that made the change
	Minor          bool       `cbor:"9,keyasint,omitempty"`  // the call itself changed only times or git's index, so a restore of previous passes over it
	AutoPullPaused bool       `cbor:"14,keyasint,omitempty"` // automatic pulls are suspended
	Summary        string     `cbor:"10,keyasint,omitempty"`
	Undo           string     `cbor:"11,keyasint,omitempty"` // the checkpoint in which a restore saved the state before it
	Rewound        string     `cbor:"15,keyasint,omitempty"` // the checkpoint that a restore of previous went back to
	Background     []string   `cbor:"16,keyasint,omitempty"` // some of the changed paths, which background processes wrote
	Shared         bool       `cbor:"17,keyasint,omitempty"` // background processes ran beside the call's command, and may have written other paths too
	Edited         []string   `cbor:"18,keyasint,omitempty"` // the files that the call itself wrote, with no command, or in which a pull kept the sandbox's side; cleared when the parent is pruned
	ParentPruned   bool       `cbor:"22,keyasint,omitempty"` // it also has the changes of earlier calls, whose checkpoints are gone
	Conversation   []Message  `cbor:"12,keyasint,omitempty"`
	Artifacts      []Artifact `cbor:"13,keyasint,omitempty"`

	Applies int64       `cbor:"20,keyasint,omitempty"` // the number of the project's last apply or undo that Base includes
	Forks   []ForkPoint `cbor:"21,keyasint,omitempty"` // of a [ForkRoot]: the forks that led to its history, oldest first and its own last
}

// A ForkPoint says where a history began.
type ForkPoint struct {
	ID      string `cbor:"1,keyasint"`           // of the history's [ForkRoot]
	Parent  string `cbor:"2,keyasint"`           // the first checkpoint of the history that was forked
	Source  string `cbor:"3,keyasint,omitempty"` // the checkpoint that was forked, or "" if it was a base
	At      int64  `cbor:"4,keyasint"`           // when that state was saved, in nanoseconds since 1970
	Applies int64  `cbor:"5,keyasint,omitempty"` // that history's Applies at the time of the fork
}

// A Message is the tool call that caused a checkpoint, or the note of a snapshot.
type Message struct {
	Role    string `cbor:"1,keyasint"`
	Content string `cbor:"2,keyasint"`
}

// An Artifact is a file attached to a checkpoint. Its content is a blob, stored like any other.
type Artifact struct {
	ID        string `cbor:"1,keyasint"`
	Name      string `cbor:"2,keyasint"`
	MediaType string `cbor:"3,keyasint"`
	Size      int64  `cbor:"4,keyasint"`
	BlobKey   string `cbor:"5,keyasint"` // see [ArtifactKey]
}

const (
	filePrefix     = "sandbox-files/sha256/"
	artifactPrefix = "sandbox-artifacts/sha256/"
)

// FileKey returns the key by which a file refers to a blob.
func FileKey(hash tree.Hash) string { return filePrefix + hash.String() }

// ArtifactKey returns the key by which an artifact refers to a blob.
func ArtifactKey(hash tree.Hash) string { return artifactPrefix + hash.String() }

// Hash returns the hash of the artifact's blob, or [ErrInvalidEntry] if its key is malformed.
func (a Artifact) Hash() (tree.Hash, error) {
	var hash tree.Hash
	digits, ok := strings.CutPrefix(a.BlobKey, artifactPrefix)
	if !ok || hash.UnmarshalText([]byte(digits)) != nil {
		return hash, ErrInvalidEntry.Errorf("the blob key %q is not %s and 64 lower-case hex digits", a.BlobKey, artifactPrefix)
	}
	return hash, nil
}

// NewID returns a random id of ten characters, with none that is easily taken for another.
func NewID() string {
	const alphabet = "0123456789abcdefghjkmnpqrstvwxyz"
	var id [10]byte
	rand.Read(id[:])
	first := id[0]
	for i, b := range id {
		id[i] = alphabet[int(b)%len(alphabet)]
	}
	// A leading letter keeps shells, YAML and models from reading the id as a number.
	id[0] = alphabet[10+int(first)%22]
	return string(id[:])
}

// Validate makes the checks of [Store.Append] that need no store.
func (c *Checkpoint) Validate() error {
	if c.ID == "" || !utf8.ValidString(c.ID) {
		return ErrInvalidID.Errorf("the checkpoint id %q is empty or not valid Unicode", c.ID)
	}
	if nanos := c.CreatedAt.UnixNano(); nanos < 0 || !time.Unix(0, nanos).Equal(c.CreatedAt) {
		return ErrInvalidEntry.Errorf("the checkpoint's time %s is not between 1970 and 2262", c.CreatedAt)
	}
	switch c.Reason {
	case Automatic, Named, ForkRoot, Setup, Initial, Restore, Pull, AutoPull, Apply:
	default:
		return ErrInvalidEntry.Errorf("%q is not a reason for a checkpoint", c.Reason)
	}
	for _, a := range c.Artifacts {
		if _, err := a.Hash(); err != nil {
			return err
		}
		if a.Size < 0 {
			return ErrInvalidEntry.Errorf("the artifact %q has a negative size", a.Name)
		}
	}
	return nil
}
