package config

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"sandbox-mcp/internal/support/atomicfile"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/fileid"
)

// knownLine is a line of the list of projects, and part of the state format. JSON cannot hold every path.
const knownLine = "%q %q %t %d %d %d %d\n"

// A KnownProject ties a project's id to its folder.
//
// Sandboxes, trust, approvals and the audit log belong to the id, so they follow the folder when it moves.
// An id is the path at which the project was first seen, with a number such as #2 if another had it first.
type KnownProject struct {
	ID   string
	Path string // where it was last seen
	// Confirmed is set once the folder has been compared with the sandboxes that it might own.
	Confirmed bool
	Folder    fileid.ID
	// Original is set if this folder was taken for a restored copy of another, and identifies that other. If the
	// original turns up after all, it gets the id back.
	Original fileid.ID
}

// KnownProjects is the state folder's list, with the project that was last recorded at its end.
type KnownProjects []KnownProject

func (p Places) knownFile() string { return filepath.Join(p.StateDir, "projects", "known") }

// KnownProjects reads the list. What is missing from it, or damaged, is worked out again from the sandboxes.
func (p Places) KnownProjects() KnownProjects {
	raw, _ := os.ReadFile(p.knownFile())
	var known KnownProjects
	for line := range strings.Lines(string(raw)) {
		var k KnownProject
		_, err := fmt.Sscanf(line, knownLine, &k.ID, &k.Path, &k.Confirmed, &k.Folder.Inode, &k.Folder.Born, &k.Original.Inode, &k.Original.Born)
		if err == nil {
			known = append(known, k)
		}
	}
	return known
}

// Get returns the project with an id, or the zero value.
func (known KnownProjects) Get(id string) KnownProject {
	if i := slices.IndexFunc(known, func(k KnownProject) bool { return k.ID == id }); i >= 0 {
		return known[i]
	}
	return KnownProject{}
}

// Find returns where the project's folder is now, or "" if it cannot be found.
func (k KnownProject) Find() string {
	if k.Folder == (fileid.ID{}) {
		return ""
	}
	return k.Folder.FindFolder(k.Path)
}

// Identify returns the id of the project at path. If sure is false, only the folder's files can settle the matter:
// it may be a restored backup, another project in the place of a deleted one, or one from another disk.
func (known KnownProjects) Identify(path string) (id string, sure bool) {
	folder := fileid.Of(path)
	for _, k := range known {
		if k.Path == path && k.Folder == folder {
			return k.ID, k.Confirmed
		}
	}
	for _, k := range known {
		// A snapshot of a whole file system has the same IDs, so the folder must also have left its old place.
		if folder.Born != 0 && (k.Folder == folder && !folder.IsAt(k.Path) || k.Original == folder) {
			return k.ID, k.Confirmed
		}
	}
	for _, k := range slices.Backward(known) {
		if k.Path == path && k.Find() == "" {
			return k.ID, false
		}
	}
	return known.NewID(path), false
}

// NewID returns an id for a project at path that none has had.
func (known KnownProjects) NewID(path string) string {
	id := path
	for n := 2; known.Get(id).ID != ""; n++ {
		id = path + "#" + strconv.Itoa(n)
	}
	return id
}

// Remember records that the folder at path is the project with this id, and confirms it.
func (p Places) Remember(id, path string) error {
	folder := fileid.Of(path)
	return p.updateKnown(func(known KnownProjects) KnownProject {
		last := known.Get(id)
		now := KnownProject{ID: id, Path: path, Confirmed: true, Folder: folder}
		switch folder {
		case last.Folder:
			now.Original = last.Original
		case last.Original:
		default:
			now.Original = last.Folder
		}
		return now
	})
}

// Adopt is [Places.Remember] at a person's explicit request. Unlike Remember, it is final: an original folder that
// turns up later does not get the id back.
func (p Places) Adopt(id, path string) error {
	return p.updateKnown(func(KnownProjects) KnownProject {
		return KnownProject{ID: id, Path: path, Confirmed: true, Folder: fileid.Of(path)}
	})
}

// updateKnown puts the project that entry returns in the list, unless it is there already.
func (p Places) updateKnown(entry func(KnownProjects) KnownProject) error {
	known := p.KnownProjects()
	if slices.Contains(known, entry(known)) {
		return nil
	}
	failed := func(err error) error {
		return errs.Unavailable.Errorf("record the project's folder: %w; check that the state folder is writable", err)
	}
	lock, err := lockFolder(filepath.Dir(p.knownFile()))
	if err != nil {
		return failed(err)
	}
	defer lock.Close()
	known = p.KnownProjects()
	now := entry(known)
	known = slices.DeleteFunc(known, func(k KnownProject) bool { return k.ID == now.ID })
	for i, k := range known {
		if k.Path != now.Path || k.Folder != now.Folder {
			continue
		}
		// The folder had another id until now. The trust that was recorded under that id moves to the new one.
		known[i].Folder, known[i].Original = fileid.ID{}, fileid.ID{}
		_ = os.Rename(p.trustFile(k.ID), p.trustFile(now.ID)) // Mostly there is none.
		_ = os.Rename(p.devcontainerTrustFile(k.ID), p.devcontainerTrustFile(now.ID))
	}
	var list bytes.Buffer
	for _, k := range append(known, now) {
		fmt.Fprintf(&list, knownLine, k.ID, k.Path, k.Confirmed, k.Folder.Inode, k.Folder.Born, k.Original.Inode, k.Original.Born)
	}
	if err := atomicfile.Replace(p.knownFile(), list.Bytes(), 0o600); err != nil {
		return failed(err)
	}
	return nil
}

// identifySource sets SourceID. ProjectID and the workspace's source must be set already.
func (l *Loaded) identifySource(known KnownProjects) {
	switch path := l.Config.Workspace.Source.Path; {
	case path == "" || l.Places.Team:
		l.SourceID = path
	case path == l.Places.Project:
		l.SourceID = l.ProjectID
	default:
		l.SourceID, _ = known.Identify(path)
	}
}

// Rebase returns a path as it is after the folder from has moved to to.
func Rebase(path, from, to string) string {
	if rest, inside := below(from, path); inside {
		return filepath.Join(to, rest)
	}
	return path
}
