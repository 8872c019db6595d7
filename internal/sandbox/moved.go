package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/fileid"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// A folder is compared with a sandbox by this many files of its top, and of each folder there.
const sampledFiles = 20

// projectID is the id of the folder that the sandbox copies: see [config.KnownProject].
func (e entry) projectID() string { return cmp.Or(e.ProjectID, e.Project) }

// localEntries returns the local person's sandboxes that copy a folder, by scope. A damaged record is left
// to the call that needs it.
func (m *Manager) localEntries(ctx context.Context, prefix string) (map[string][]entry, error) {
	all, err := m.entries().List(ctx, "", prefix)
	if err != nil && !errors.Is(err, errs.Corrupt) {
		return nil, err
	}
	byScope := map[string][]entry{}
	for _, e := range all {
		if e.Project != "" {
			byScope[e.Scope] = append(byScope[e.Scope], e)
		}
	}
	return byScope, nil
}

// Recognize settles which project the source's folder is, and brings its sandboxes along if it has moved.
// Call it before any other use of a configuration, and then ask for the configuration again, since its ids
// may have changed. The notice is mostly "".
//
// A folder that was renamed is known by its inode. One with a new inode is compared with the sandboxes: in the
// old place it may be a backup or a new mount, and elsewhere it may have come from another disk. Neither counts
// while the original can be found.
func (m *Manager) Recognize(ctx context.Context, cfg *config.Loaded) (notice string, err error) {
	places, path := cfg.Places, cfg.Config.Workspace.Source.Path
	if places.Team || places.CheckProject() != nil && (path == "" || path == places.Project) {
		return "", nil
	}
	if path != places.Project && places.CheckProject() == nil {
		_ = places.Remember(cfg.ProjectID, places.Project) // It has no sandboxes, and at worst needs trust again.
	}
	if fileid.Of(path) == (fileid.ID{}) {
		return "", nil
	}
	known := places.KnownProjects()
	id, sure := known.Identify(path)
	projects, err := m.localEntries(ctx, digest(id)+"/")
	if err != nil {
		return "", err
	}
	if own := projects[digest(id)]; len(own) == 0 || !sure && !m.resembles(ctx, own, known.Get(id), path) {
		if projects, err = m.localEntries(ctx, ""); err != nil {
			return "", err
		}
		if moved := m.findMoved(ctx, projects, known, path, sure); moved != "" {
			id = moved
		} else if !sure {
			for len(projects[digest(id)]) > 0 {
				known = append(known, config.KnownProject{ID: id})
				id = known.NewID(path)
			}
			notice = predecessorNotice(projects, path)
		}
	}
	// On a full disk the work must stay within reach, and does as long as the id is found again.
	if err := places.Remember(id, path); err != nil && id != cfg.SourceID {
		return "", err
	}
	followed, err := m.follow(ctx, projects[digest(id)], path)
	return cmp.Or(followed, notice), err
}

func predecessorNotice(projects map[string][]entry, path string) string {
	for _, entries := range projects {
		if e := entries[0]; e.Project == path {
			return fmt.Sprintf("Another project was at %s before, and keeps its sandboxes. If this folder is that project, the user can run `sandbox-mcp adopt %s`.",
				path, text.Join([]string{e.projectID()}))
		}
	}
	return ""
}

// findMoved returns the id of the one project that has lost its folder and is the folder at path, or "". A
// folder that is sure to be another project's can only have had a backup restored into it.
func (m *Manager) findMoved(ctx context.Context, projects map[string][]entry, known config.KnownProjects, path string, sure bool) string {
	var found []string
	for _, entries := range projects {
		e := entries[0]
		record := known.Get(e.projectID())
		switch {
		case record.Folder.IsAt(record.Path):
			continue
		case e.Project == path:
			if !m.resembles(ctx, entries, record, path) {
				continue
			}
		// Without a record, only its age tells the folder from a copy made since.
		case sure, !record.Confirmed && !bornBefore(path, entries), !m.hasSameFiles(ctx, entries, path):
			continue
		case fileid.Of(e.Project).IsAt(e.Project) && m.resembles(ctx, entries, record, e.Project):
			continue
		}
		if record.Find() == "" || record.Folder.IsAt(path) {
			found = append(found, e.projectID())
		}
	}
	if len(found) != 1 {
		return ""
	}
	return found[0]
}

func bornBefore(path string, entries []entry) bool {
	born := fileid.Of(path).Born
	return slices.ContainsFunc(entries, func(e entry) bool { return born <= e.CreatedAt.UnixNano() })
}

// resembles reports whether the folder at path, where a project was, can be that project. Git decides if it
// can, and else the names of the files.
func (m *Manager) resembles(ctx context.Context, entries []entry, record config.KnownProject, path string) bool {
	// A folder that is older than sandboxes which have no record is most likely the very one, however much it has changed.
	presumed := !record.Confirmed && bornBefore(path, entries)
	bases := m.bases(ctx, entries)
	return len(bases) == 0 || slices.ContainsFunc(bases, func(base tree.Hash) bool {
		shares, decides := gitrepo.SharesCommits(ctx, m.options.Store.Checkpoints(""), base, path)
		switch {
		case shares, presumed && !decides:
			return true
		case decides && !presumed:
			return false
		}
		c := m.compare(ctx, base, path)
		return c.sampled == 0 || 2*c.present >= c.sampled && c.sameSize > 0
	})
}

// hasSameFiles reports whether most of a project's files are at path with the very same times, which mv keeps
// and a clone does not.
func (m *Manager) hasSameFiles(ctx context.Context, entries []entry, path string) bool {
	return slices.ContainsFunc(m.bases(ctx, entries), func(base tree.Hash) bool {
		c := m.compare(ctx, base, path)
		return c.sampled > 0 && 2*c.sameTime >= c.sampled
	})
}

// bases returns the project as its sandboxes last saw it, leaving out those that cannot be read.
func (m *Manager) bases(ctx context.Context, entries []entry) (bases []tree.Hash) {
	for _, e := range entries {
		if head, _ := m.history(e.identity).Recent(ctx, 1); len(head) > 0 && !slices.Contains(bases, head[0].Base) {
			bases = append(bases, head[0].Base)
		}
	}
	return bases
}

// A likeness counts files of a stored state that a folder has too. Each count is part of the one before.
type likeness struct{ sampled, present, sameSize, sameTime int }

func (m *Manager) compare(ctx context.Context, state tree.Hash, path string) (c likeness) {
	objects := m.options.Store.Checkpoints("")
	count := func(folder string, listed tree.Tree) {
		files := slices.DeleteFunc(slices.Clone(listed), func(e tree.Entry) bool { return e.Kind != tree.File })
		for _, file := range files[:min(len(files), sampledFiles)] {
			c.sampled++
			info, err := os.Lstat(filepath.Join(path, folder, file.Name))
			if err != nil {
				continue
			}
			c.present++
			if info.Size() != file.Size {
				continue
			}
			c.sameSize++
			if info.ModTime().UnixNano() == file.MTime {
				c.sameTime++
			}
		}
	}
	top, _ := tree.Load(ctx, objects, state) // What cannot be read is no evidence.
	count("", top)
	for _, e := range top {
		if e.Kind == tree.Dir && !tree.InGit(e.Name) {
			listed, _ := tree.Load(ctx, objects, e.Hash)
			count(e.Name, listed)
		}
	}
	return c
}

// follow points the records of a project's sandboxes at its folder. Their environments still have the old
// path, so the next call to each rebuilds it.
func (m *Manager) follow(ctx context.Context, entries []entry, path string) (notice string, err error) {
	for _, e := range entries {
		from := e.Project
		if from == string([]rune(path)) { // as JSON keeps it
			continue
		}
		notice = MovedNotice(from, path)
		err = errors.Join(err, m.amend(ctx, e, func(e *entry) {
			e.ProjectID, e.Project, e.Bind = e.projectID(), path, config.Rebase(e.Bind, from, path)
			for i, mount := range e.Mounts {
				e.Mounts[i] = config.Rebase(mount, from, path)
			}
		}))
	}
	return notice, err
}

// MovedNotice tells of a project's new path.
func MovedNotice(from, to string) string {
	return fmt.Sprintf("The project moved from %s to %s, and its sandboxes followed. Use the new path from now on.", from, to)
}

// Adopt makes the source's folder the project that has this id, or else was last seen at this path. It
// returns the names of that project's sandboxes. A folder with sandboxes of its own is errs.Conflict.
func (m *Manager) Adopt(ctx context.Context, cfg *config.Loaded, former string) ([]string, error) {
	path := cfg.Config.Workspace.Source.Path
	if path == "" {
		return nil, errs.InvalidArgument.Errorf("workspace.source is not a folder, so its sandboxes never move")
	}
	projects, err := m.localEntries(ctx, "")
	if err != nil {
		return nil, err
	}
	own, adopted := projects[scopeOf(cfg)], projects[digest(former)]
	for _, entries := range projects {
		if adopted == nil && entries[0].Project == former {
			adopted = entries
		}
	}
	switch {
	case adopted == nil:
		return nil, errs.NotFound.Errorf("no project at %s has sandboxes; `sandbox-mcp gc --dry-run` names those that have lost their folder", former)
	case len(own) > 0 && own[0].Scope != adopted[0].Scope:
		return nil, errs.Conflict.Errorf("this folder has sandboxes of its own (%s); apply their work, and remove them with `sandbox-mcp rm` first",
			strings.Join(namesOf(own), ", "))
	}
	if err := cfg.Places.Adopt(adopted[0].projectID(), path); err != nil {
		return nil, err
	}
	_, err = m.follow(ctx, adopted, path)
	return namesOf(adopted), err
}

func namesOf(entries []entry) []string {
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.Name
	}
	return names
}

// lostFolder says where to look for a sandbox whose project is no longer where it was, or returns "".
func (e entry) lostFolder(known config.KnownProjects) string {
	record := known.Get(e.projectID())
	gone := fileid.Of(e.Project) == fileid.ID{} || record.ID != "" && !record.Folder.IsAt(record.Path)
	if e.Tenant != "" || e.Project == "" || !gone {
		return ""
	}
	return fmt.Sprintf("The sandbox %q belongs to %s, which was moved or deleted. Run `sandbox-mcp adopt %s` where the project is now, "+
		"or in an empty folder to use diff, cp and rm.", e.Name, e.Project, text.Join([]string{e.projectID()}))
}
