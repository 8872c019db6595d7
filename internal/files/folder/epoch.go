package folder

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"sandbox-mcp/internal/support/atomicfile"
)

// epochFile is in a guest's state folder. It names the last epoch in which the workspace was known to be intact.
const epochFile = "epoch"

// An Epoch lasts while the machine stays up and a folder's disk stays attached. Within one, the kernel
// keeps what was written and not synced, whichever process dies. From one to the next, any of that may be lost.
type Epoch struct {
	boot string
	disk string // "" where the system does not say
}

// EpochOf returns the present epoch of a folder.
func EpochOf(path string) Epoch { return Epoch{bootID(), diskSequence(path)} }

func (e Epoch) encode() string { return e.boot + " " + e.disk + "\n" }

// is reports whether encoded is this epoch. A damaged encoding matches no epoch.
func (e Epoch) is(encoded string) bool {
	line, complete := strings.CutSuffix(encoded, "\n")
	boot, disk, _ := strings.Cut(line, " ")
	return complete && boot == e.boot && (disk == e.disk || disk == "" || e.disk == "")
}

// Start records the epoch in a state folder that is about to be renamed into place. That needs no sync:
// the file's name reaches the disk before the folder's, and a file that lost its content counts as another epoch.
func (e Epoch) Start(state string) error {
	return os.WriteFile(filepath.Join(state, epochFile), []byte(e.encode()), 0o600)
}

// Record durably records the epoch in a state folder.
func (e Epoch) Record(state string) error {
	if err := atomicfile.Replace(filepath.Join(state, epochFile), []byte(e.encode()), 0o600); err != nil {
		return err
	}
	dir, err := os.Open(state)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// Recorded reports whether a state folder records this epoch. If it records none, the error is [fs.ErrNotExist].
func (e Epoch) Recorded(state string) (bool, error) {
	encoded, err := os.ReadFile(filepath.Join(state, epochFile))
	return err == nil && e.is(string(encoded)), err
}
