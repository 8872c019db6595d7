package config

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/sys/unix"
	"golang.org/x/text/encoding/unicode"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/atomicfile"
	"sandbox-mcp/internal/support/errs"
)

// AddGrants records grants for the project under `projects` in the user's own file, and returns that
// file's path. Those that are there already are not repeated.
func AddGrants(places Places, grants policy.Grants) (string, error) {
	project := Project{Commands: grants.Commands, FileWrites: grants.FileWrites, Hosts: grants.Hosts, HostTools: grants.HostTools, Apply: grants.Apply}
	return editUserFile(places, func(e *editor) error {
		return e.merge([]string{"projects", places.Project}, encode(reflect.ValueOf(project), field{}))
	})
}

// AddRules adds rules to the user's own file: some for all projects, and some for this one. What no rule matches is
// decided as before. It returns the file's path, and whether the file lacked any of the rules.
func (l *Loaded) AddRules(everywhere, here Patterns) (path string, changed bool, err error) {
	path, err = editUserFile(l.Places, func(e *editor) error {
		before := e.doc
		_, block := lookup(before.root, "policy")
		err := e.merge(nil, l.rulesTree(everywhere, here, block != nil))
		changed = e.doc != before
		return err
	})
	return path, changed, err
}

// FormatRules returns, as YAML, what [Loaded.AddRules] would add to a file that has none of the rules.
func (l *Loaded) FormatRules(everywhere, here Patterns) string {
	tree := l.rulesTree(everywhere, here, l.userHasPolicy)
	if len(tree.Content) == 0 {
		return ""
	}
	return formatYAML(tree)
}

func (l *Loaded) rulesTree(everywhere, here Patterns, hasBlock bool) *yaml.Node {
	tree := mapNode()
	block := Policy{Commands: everywhere.Commands, Hosts: everywhere.Hosts, HostTools: everywhere.HostTools}
	if block.patterns() > 0 {
		if !hasBlock {
			block.Extends = extendsStarter // A new block would otherwise make everything ask.
		}
		put(tree, "policy", encode(reflect.ValueOf(block), field{}))
	}
	if project := encode(reflect.ValueOf(Project{Rules: here}), field{}); len(project.Content) > 0 {
		put(tree, "projects", put(mapNode(), l.ProjectID, project))
	}
	return tree
}

// AddPool appends a pool to the user's own file, and returns that file's path. A name that is taken
// is [errs.Conflict]. The first pool of the list is the default one.
func AddPool(places Places, pool Pool) (string, error) {
	return editUserFile(places, func(e *editor) error {
		if poolIndex(e, pool.Name) >= 0 {
			return errs.Conflict.Errorf("%s already has a pool named %q; remove it first, or choose another name", e.doc.path, pool.Name)
		}
		return e.add([]string{"pools"}, encode(reflect.ValueOf(pool), field{}))
	})
}

// RemovePool removes a pool from the user's own file, and returns that file's path. One that the file
// does not have is [errs.NotFound]. Whether sandboxes still use it is for the caller to check.
func RemovePool(places Places, name string) (string, error) {
	return editUserFile(places, func(e *editor) error {
		i := poolIndex(e, name)
		if i < 0 {
			return errs.NotFound.Errorf("%s has no pool named %q; `sandbox-mcp config` shows which file each pool is in", e.doc.path, name)
		}
		return e.remove([]string{"pools"}, i)
	})
}

func poolIndex(e *editor, name string) int {
	_, pools := lookup(e.doc.root, "pools")
	if pools == nil {
		return -1
	}
	return slices.IndexFunc(items(target(pools)), func(pool *yaml.Node) bool {
		_, value := lookup(target(pool), "name")
		return value != nil && target(value).Value == name
	})
}

// editUserFile changes the user's file under a lock, and writes it only if it still loads. It returns the file's
// path.
func editUserFile(places Places, change func(*editor) error) (string, error) {
	if places.UserFile == "" {
		return "", errs.Unavailable.Errorf("there is no home folder to keep your configuration in; set XDG_CONFIG_HOME")
	}
	unwritable := func(err error) error {
		return errs.Unavailable.Errorf("edit %s: %w; make it and its folder writable", places.UserFile, err)
	}
	lock, err := lockFolder(filepath.Dir(places.UserFile))
	if err != nil {
		return "", unwritable(err)
	}
	defer lock.Close()
	old, err := (&inputs{}).userFile(places)
	if err != nil {
		return "", err
	}
	if old == nil {
		old = &content{path: places.UserFile}
	}
	raw, err := edited(places, old, change)
	if err != nil || bytes.Equal(raw, old.raw) {
		return old.path, err
	}
	// The file is often a link into a repository of dotfiles, and must stay one.
	path, err := filepath.EvalSymlinks(old.path)
	if err != nil {
		path = old.path
	} else if err := unix.Access(path, unix.W_OK); err != nil {
		return "", unwritable(err)
	}
	if err := atomicfile.Replace(path, raw, 0o600); err != nil {
		return "", unwritable(err)
	}
	return old.path, nil
}

func edited(places Places, old *content, change func(*editor) error) ([]byte, error) {
	if err := newLoaded(places).addTrusted(old, RoleUser); err != nil {
		return nil, err
	}
	e := &editor{doc: old.parsed}
	if err := change(e); err != nil || e.doc == old.parsed {
		return old.raw, err
	}
	raw, err := encodeLike(old.raw, strings.Join(e.doc.lines, "\n"))
	if err != nil {
		return nil, err
	}
	if int64(len(raw)) > maxFileBytes {
		return nil, errs.LimitExceeded.Errorf("%s would pass the limit of %s; remove what you no longer need from it", old.path, Size(maxFileBytes))
	}
	l := newLoaded(places)
	if err := l.addTrusted(&content{path: old.path, raw: raw}, RoleUser); err != nil {
		return nil, err
	}
	c := &checker{Loaded: l}
	c.pools(l.Config.Pools)
	return raw, c.err
}

// encodeLike encodes text with the line ends, the encoding and the byte-order mark of old.
func encodeLike(old []byte, text string) ([]byte, error) {
	if strings.Contains(decodeText(old), "\r\n") {
		text = strings.ReplaceAll(text, "\n", "\r\n")
	}
	encoding := unicode.UTF8
	switch {
	case bytes.HasPrefix(old, []byte{0xff, 0xfe}):
		encoding = unicode.UTF16(unicode.LittleEndian, unicode.UseBOM)
	case bytes.HasPrefix(old, []byte{0xfe, 0xff}):
		encoding = unicode.UTF16(unicode.BigEndian, unicode.UseBOM)
	case bytes.HasPrefix(old, []byte("\ufeff")):
		encoding = unicode.UTF8BOM
	}
	return encoding.NewEncoder().Bytes([]byte(text))
}

// lockFolder locks the folder itself, since the file is replaced. Closing the result unlocks it.
func lockFolder(path string) (*os.File, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, err
	}
	folder, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(folder.Fd()), unix.LOCK_EX)
	}
	if err != nil {
		folder.Close()
		return nil, err
	}
	return folder, nil
}
