package install

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"sandbox-mcp/internal/cli/install/splice"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
)

// A receipt records what installs did to one file, so that a removal can tell that from the user's own changes.
type receipt struct {
	MadeFile bool          `json:"made_file,omitempty"`
	Made     []splice.Path `json:"made,omitempty"`     // tables and lists, the outermost first
	Replaced []replacement `json:"replaced,omitempty"` // by an exclusion's values
	Added    []string      `json:"added,omitempty"`    // to an exclusion's list
}

type replacement struct {
	Path splice.Path `json:"path"`
	Was  splice.Raw  `json:"was,omitempty"`
}

func receiptPath(places config.Places, file string) string {
	return filepath.Join(places.StateDir, "install", fmt.Sprintf("%x.json", sha256.Sum256([]byte(file))))
}

func hasReceipt(places config.Places, file string) bool {
	_, err := os.Stat(receiptPath(places, file))
	return err == nil
}

func readReceipt(path string) (r receipt, err error) {
	raw, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return r, nil
	}
	if err == nil {
		err = json.Unmarshal(raw, &r)
	}
	if err != nil {
		return r, errs.Unavailable.Errorf("read the record of an earlier install: %w; delete %s to go on without it", err, path)
	}
	return r, nil
}

func (r *receipt) write(path string) error {
	raw, err := json.Marshal(r)
	if err == nil {
		err = replaceFile(path, string(raw), privateMode)
	}
	if err != nil {
		return errs.Unavailable.Errorf("record the install: %w; check that the state folder is writable", err)
	}
	return nil
}

// noteMissing records the tables and lists that are about to be made on the way to path, and path itself.
func (r *receipt) noteMissing(doc *splice.Document, path splice.Path) {
	for n := 1; n <= len(path); n++ {
		known := slices.ContainsFunc(r.Made, func(made splice.Path) bool { return slices.Equal(made, path[:n]) })
		if !known && !doc.Has(path[:n]) {
			r.Made = append(r.Made, path[:n])
		}
	}
}

// disableTools switches the client's own tools off, and records what that changed.
func (r *receipt) disableTools(doc *splice.Document, e exclusion) error {
	for _, a := range e.values {
		if doc.Holds(a.path, a.value) {
			continue
		}
		r.noteMissing(doc, a.path[:len(a.path)-1])
		r.Replaced = slices.DeleteFunc(r.Replaced, func(old replacement) bool { return slices.Equal(old.Path, a.path) })
		r.Replaced = append(r.Replaced, replacement{a.path, doc.Raw(a.path)})
		if err := doc.Set(a.path, a.value); err != nil {
			return err
		}
	}
	r.noteMissing(doc, e.list)
	for _, item := range e.items {
		if !slices.Contains(doc.Words(e.list), item) {
			r.Added = sortedSet(r.Added, []string{item})
		}
		if err := doc.AddItem(e.list, item); err != nil {
			return err
		}
	}
	return nil
}

// restoreTools undoes disableTools. A value that the user has changed since is theirs, and stays.
func (r *receipt) restoreTools(doc *splice.Document, e exclusion) (err error) {
	for _, old := range slices.Backward(r.Replaced) {
		unchanged := slices.ContainsFunc(e.values, func(a assignment) bool { return slices.Equal(a.path, old.Path) && doc.Holds(a.path, a.value) })
		switch {
		case !unchanged:
		case old.Was == "":
			err = errors.Join(err, doc.Remove(old.Path))
		default:
			err = errors.Join(err, doc.Set(old.Path, old.Was))
		}
	}
	for _, item := range r.Added {
		err = errors.Join(err, doc.RemoveItem(e.list, item))
	}
	return err
}
