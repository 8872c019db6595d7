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
	Made     []splice.Path `json:"made,omitempty"` // tables and lists, the outermost first
	Replaced []replacement `json:"replaced,omitempty"`
	Listed   []listItem    `json:"listed,omitempty"`

	// Added is what earlier releases had in place of Listed, when --exclusive added to only one list.
	Added []string `json:"added,omitempty"`
}

type listItem struct {
	List splice.Path `json:"list"`
	Item string      `json:"item"`
}

type replacement struct {
	Path splice.Path `json:"path"`
	Was  splice.Raw  `json:"was,omitempty"`
}

func receiptPath(places config.Places, file string) string {
	return filepath.Join(places.StateDir, "install", fmt.Sprintf("%x.json", sha256.Sum256([]byte(file))))
}

func hasReceipt(places config.Places, file string) bool {
	return exists(receiptPath(places, file))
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

// apply writes a setting, and records what that changed.
func (r *receipt) apply(doc *splice.Document, s setting) error {
	if s.value != nil {
		if doc.Holds(s.path, s.value) {
			return nil
		}
		r.noteMissing(doc, s.path[:len(s.path)-1])
		r.Replaced = slices.DeleteFunc(r.Replaced, func(old replacement) bool { return slices.Equal(old.Path, s.path) })
		r.Replaced = append(r.Replaced, replacement{s.path, doc.Raw(s.path)})
		return doc.Set(s.path, s.value)
	}
	r.noteMissing(doc, s.path)
	if !doc.Has(s.path) {
		if err := doc.Set(s.path, splice.Strings{}); err != nil {
			return err
		}
	}
	for _, item := range s.items {
		if !slices.Contains(doc.Words(s.path), item) && !r.lists(s.path, item) {
			r.Listed = append(r.Listed, listItem{s.path, item})
		}
		if err := doc.AddItem(s.path, item); err != nil {
			return err
		}
	}
	return nil
}

func (r *receipt) lists(list splice.Path, item string) bool {
	return slices.ContainsFunc(r.Listed, func(listed listItem) bool { return listed.Item == item && slices.Equal(listed.List, list) })
}

// replacementOf returns the record of a value that an install wrote. One that the user has changed since is
// theirs, and has none.
func (r *receipt) replacementOf(doc *splice.Document, s setting) (replacement, bool) {
	i := slices.IndexFunc(r.Replaced, func(old replacement) bool { return slices.Equal(old.Path, s.path) })
	if i < 0 || s.value == nil || !doc.Holds(s.path, s.value) {
		return replacement{}, false
	}
	return r.Replaced[i], true
}

// inForce reports whether an install wrote some of a setting, and the file still has that.
func (r *receipt) inForce(doc *splice.Document, s setting) bool {
	_, replaced := r.replacementOf(doc, s)
	return replaced || slices.ContainsFunc(doc.Words(s.path), func(item string) bool { return r.lists(s.path, item) })
}

// undo takes back what installs wrote of a setting.
func (r *receipt) undo(doc *splice.Document, s setting) (err error) {
	if old, replaced := r.replacementOf(doc, s); replaced {
		if old.Was == "" {
			return doc.Remove(s.path)
		}
		return doc.Set(s.path, old.Was)
	}
	for _, listed := range r.Listed {
		if slices.Equal(listed.List, s.path) {
			err = errors.Join(err, doc.RemoveItem(s.path, listed.Item))
		}
	}
	return err
}

// undoFormer takes back what an earlier release added to a list, and reports whether any of it was still there.
func (r *receipt) undoFormer(doc *splice.Document, list splice.Path) (found bool, err error) {
	for _, item := range r.Added {
		found = found || slices.Contains(doc.Words(list), item)
		err = errors.Join(err, doc.RemoveItem(list, item))
	}
	r.Added = nil
	return found, err
}
