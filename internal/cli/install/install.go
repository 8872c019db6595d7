// Package install registers the server with an MCP client, by editing that client's settings.
//
// Everything is planned before anything is written. The rest of a file stays byte for byte, one that
// does not parse is refused, and each is replaced whole or not at all. Installing again changes nothing,
// or upgrades what an earlier release wrote. A secret is passed on by its name, never its value. What an install
// changes beside the server's own entry is noted in the state folder, so that a removal puts back exactly that.
package install

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/cli/install/splice"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// ServerName is what clients call the server.
const ServerName = "sandbox"

// The scopes.
const (
	ScopeUser    = "user"
	ScopeProject = "project"
)

// A Request says what to install or remove.
type Request struct {
	Client    string // one of [Clients]
	Scope     string
	Remove    bool
	Exclusive bool // also switch off the client's own shell and file tools; only a removal switches them on again
	Force     bool // even if the entry of that name is another program's

	Binary     string // the absolute path of this program
	Places     config.Places
	PinProject bool          // the server is for this project wherever it is started
	Sandbox    string        // the server's default sandbox, or ""
	Tools      []string      // the names of the server's tools
	Config     config.Config // only for the names of its secrets
	Environ    []string      // the user's environment
}

// A Plan is the changes that a request needs.
type Plan struct {
	Client string   `json:"client"`
	Scope  string   `json:"scope"`
	Files  []*File  `json:"files"`
	Notes  []string `json:"notes,omitempty"` // a sentence each, for the user

	request Request
}

// Prepare reads the client's files and works out their new text. It writes nothing.
func Prepare(request Request) (*Plan, error) {
	p := &Plan{Client: request.Client, Scope: request.Scope, request: request}
	c, err := clientFor(request)
	if err != nil {
		return nil, err
	}
	if request.Remove {
		err = p.unregister(c)
	} else {
		err = p.register(c)
	}
	if err != nil {
		return nil, err
	}
	for _, file := range p.Files {
		file.compare()
	}
	return p, nil
}

// Apply writes the files. One that has changed since [Prepare] is [errs.Conflict].
func (p *Plan) Apply() error {
	for _, file := range p.Files {
		if err := file.commit(p.request); err != nil {
			return err
		}
	}
	return nil
}

func (p *Plan) register(c client) error {
	// The entry comes first in the plan, so that an interruption never leaves the client with no tools.
	for _, file := range c.files {
		if err := p.edit(file, func(f *File) error { return p.checkOwner(f, c.entryPath()) }); err != nil {
			return err
		}
	}
	wasExclusive, err := p.upgrade(c)
	if err != nil {
		return err
	}
	if wasExclusive {
		p.request.Exclusive = true
		if c, err = clientFor(p.request); err != nil {
			return err
		}
	}
	for _, file := range c.files {
		if err := p.edit(file, func(f *File) error { return writeEntry(f, c) }); err != nil {
			return err
		}
	}
	for _, s := range c.allow {
		err := p.edit(s.file, func(f *File) error {
			if s.value != nil && f.doc.Has(s.path) {
				return nil
			}
			return f.receipt.apply(f.doc, s)
		})
		if err != nil {
			return err
		}
	}
	p.note(c.note)
	if !p.request.Exclusive {
		return nil
	}
	p.note(c.exclusiveNote)
	if scratch := newInstallation(p.request).scratchFolder(); scratch != "" && len(c.exclusive) > 0 {
		p.note("The client's own shell and file tools are off until you run install with --remove. Outside a project, the agent works on " + scratch + ".")
	}
	for _, s := range c.exclusive {
		if err := p.edit(s.file, func(f *File) error { return f.receipt.apply(f.doc, s) }); err != nil {
			return err
		}
	}
	return nil
}

// upgrade takes back what an earlier release listed for --exclusive, so that it can be written in today's form.
// It reports whether an earlier install with --exclusive, by any release, is still in force.
func (p *Plan) upgrade(c client) (exclusive bool, _ error) {
	for _, s := range c.exclusive {
		if !hasReceipt(p.request.Places, s.file) {
			continue
		}
		err := p.edit(s.file, func(f *File) error {
			exclusive = exclusive || f.receipt.inForce(f.doc, s)
			if len(f.receipt.Added) == 0 {
				return nil
			}
			found, err := f.receipt.undoFormer(f.doc, c.formerList)
			exclusive = exclusive || found
			return errors.Join(err, f.removeEmpty())
		})
		if err != nil {
			return false, err
		}
	}
	return exclusive, nil
}

func writeEntry(f *File, c client) error {
	entry := c.entryPath()
	f.receipt.noteMissing(f.doc, c.servers)
	err := f.doc.Set(entry, c.entry)
	for _, field := range c.defaults {
		if err == nil && !f.doc.Has(entry.Key(field.Key)) {
			err = f.doc.Set(entry.Key(field.Key), field.Value)
		}
	}
	// Names are added one by one, to keep those that the user or an install in another project has listed.
	for _, name := range c.forwarded {
		if err == nil {
			err = f.doc.AddItem(entry.Key(forwardedKey), name)
		}
	}
	return err
}

// unregister gives the client its own tools back first, so that it is never left with none.
func (p *Plan) unregister(c client) (err error) {
	for _, s := range slices.Backward(slices.Concat(c.allow, c.exclusive)) {
		if !hasReceipt(p.request.Places, s.file) {
			continue
		}
		err := p.edit(s.file, func(f *File) error {
			_, err := f.receipt.undoFormer(f.doc, c.formerList)
			return errors.Join(err, f.receipt.undo(f.doc, s))
		})
		if err != nil {
			return err
		}
	}
	for _, file := range c.files {
		err := p.edit(file, func(f *File) error {
			if err := p.checkOwner(f, c.entryPath()); err != nil {
				return err
			}
			return f.doc.Remove(c.entryPath())
		})
		if err != nil {
			return err
		}
	}
	for _, f := range p.Files {
		err = errors.Join(err, f.removeEmpty())
	}
	return err
}

// checkOwner checks that the entry, if there is one, is this program's. With Force, it removes another program's.
func (p *Plan) checkOwner(f *File, entry splice.Path) error {
	words := slices.Concat(f.doc.Words(entry.Key("command")), f.doc.Words(entry.Key("args")))
	ours := slices.ContainsFunc(words, func(word string) bool {
		return word == "serve" || word == p.request.Binary || strings.HasPrefix(filepath.Base(word), "sandbox-mcp")
	})
	switch {
	case ours || !f.doc.Has(entry) || f.doc.IsEmpty(entry):
		return nil
	case p.request.Force:
		return f.doc.Remove(entry)
	}
	return errs.Conflict.Errorf("%s is another program's server; rename it there, or give it up with --force", entry)
}

// edit changes a file, which is read the first time that it is named.
func (p *Plan) edit(path string, change func(*File) error) error {
	i := slices.IndexFunc(p.Files, func(f *File) bool { return f.Path == path })
	if i < 0 {
		f, err := openFile(path, p.request)
		if err != nil {
			return err
		}
		i, p.Files = len(p.Files), append(p.Files, f)
	}
	if err := change(p.Files[i]); err != nil {
		return fmt.Errorf("%s was left as it is: %w", path, err)
	}
	return nil
}

func (p *Plan) note(sentence string) {
	if sentence != "" {
		p.Notes = append(p.Notes, sentence)
	}
}

// clientFor checks a request, and returns the settings that its client needs.
func clientFor(r Request) (client, error) {
	if r.Scope != ScopeUser && r.Scope != ScopeProject {
		return client{}, errs.InvalidArgument.Errorf("there is no scope %q; use %s or %s", r.Scope, ScopeUser, ScopeProject)
	}
	if r.Scope == ScopeUser && r.Places.Home == "" {
		return client{}, errs.InvalidArgument.Errorf("there is no home folder; set HOME, or use --scope %s", ScopeProject)
	}
	if r.Scope == ScopeProject {
		if err := r.Places.CheckProject(); err != nil {
			return client{}, err
		}
	}
	if build, ok := clients()[r.Client]; ok {
		return build(newInstallation(r)), nil
	}
	remedy := "use one of " + strings.Join(Clients(), ", ")
	if near := text.Nearest(r.Client, Clients()); near != "" {
		remedy = "did you mean " + near + "?"
	}
	return client{}, errs.InvalidArgument.Errorf("there is no client %q; %s", r.Client, remedy)
}
