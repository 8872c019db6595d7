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

// Moves keeps a project's sandboxes with it when its folder is moved, restored or replaced.
type Moves struct {
	store   Store
	records records
}

// folderSandboxes returns the local person's sandboxes that copy a folder, by scope. A damaged record is left
// to the call that needs it.
func (mv Moves) folderSandboxes(ctx context.Context, prefix string) (map[string][]record, error) {
	all, err := mv.records.table().List(ctx, "", prefix)
	if err != nil && !errors.Is(err, errs.Corrupt) {
		return nil, err
	}
	byScope := map[string][]record{}
	for _, r := range all {
		if r.Project != "" {
			byScope[r.Scope] = append(byScope[r.Scope], r)
		}
	}
	return byScope, nil
}

// Recognize decides which project the source's folder is, and brings its sandboxes along if it has moved.
// Call it before any other use of a configuration, and then ask for the configuration again, since its ids
// may have changed. The notice may be empty.
//
// A folder that was renamed is known by its inode. One with a new inode is compared with the sandboxes: in the
// old place it may be a backup or a new mount, and elsewhere it may have come from another disk. Neither counts
// while the original can be found.
func (mv Moves) Recognize(ctx context.Context, cfg *config.Loaded) (notice string, err error) {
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
	projects, err := mv.folderSandboxes(ctx, digest(id)+"/")
	if err != nil {
		return "", err
	}
	if own := projects[digest(id)]; len(own) == 0 || !sure && !mv.resembles(ctx, own, known.Get(id), path) {
		if projects, err = mv.folderSandboxes(ctx, ""); err != nil {
			return "", err
		}
		if moved := mv.findMoved(ctx, projects, known, path, sure); moved != "" {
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
	followed, err := mv.followMove(ctx, projects[digest(id)], path)
	return cmp.Or(followed, notice), err
}

func predecessorNotice(projects map[string][]record, path string) string {
	for _, sandboxes := range projects {
		if r := sandboxes[0]; r.Project == path {
			return fmt.Sprintf("Another project was at %s before, and keeps its sandboxes. If this folder is that project, the user can run `sandbox-mcp adopt %s`.",
				path, text.Join([]string{r.projectID()}))
		}
	}
	return ""
}

// findMoved returns the id of the one project that has lost its folder and is the folder at path, or "". A
// folder that is sure to be another project's can only have had a backup restored into it.
func (mv Moves) findMoved(ctx context.Context, projects map[string][]record, known config.KnownProjects, path string, sure bool) string {
	var found []string
	for _, sandboxes := range projects {
		r := sandboxes[0]
		project := known.Get(r.projectID())
		switch {
		case project.Folder.IsAt(project.Path):
			continue
		case r.Project == path:
			if !mv.resembles(ctx, sandboxes, project, path) {
				continue
			}
		// If the project's inode was never noted, only its age tells the folder from a copy made since.
		case sure, !project.Confirmed && !bornBefore(path, sandboxes), !mv.hasSameFiles(ctx, sandboxes, path):
			continue
		case fileid.Of(r.Project).IsAt(r.Project) && mv.resembles(ctx, sandboxes, project, r.Project):
			continue
		}
		if project.Find() == "" || project.Folder.IsAt(path) {
			found = append(found, r.projectID())
		}
	}
	if len(found) != 1 {
		return ""
	}
	return found[0]
}

func bornBefore(path string, sandboxes []record) bool {
	born := fileid.Of(path).Born
	return slices.ContainsFunc(sandboxes, func(r record) bool { return born <= r.CreatedAt.UnixNano() })
}

// resembles reports whether the folder at path, where a project was, can be that project. Git decides if it
// can, and else the names of the files.
func (mv Moves) resembles(ctx context.Context, sandboxes []record, project config.KnownProject, path string) bool {
	// A folder that is older than the sandboxes is most likely the very one, however much it has changed.
	// That counts only if the project's inode was never noted.
	presumed := !project.Confirmed && bornBefore(path, sandboxes)
	bases := mv.bases(ctx, sandboxes)
	return len(bases) == 0 || slices.ContainsFunc(bases, func(base tree.Hash) bool {
		shares, decides := gitrepo.SharesCommits(ctx, mv.store.Checkpoints(""), base, path)
		switch {
		case shares, presumed && !decides:
			return true
		case decides && !presumed:
			return false
		}
		c := mv.compare(ctx, base, path)
		return c.sampled == 0 || 2*c.present >= c.sampled && c.sameSize > 0
	})
}

// hasSameFiles reports whether most of a project's files are at path with the very same times, which mv keeps
// and a clone does not.
func (mv Moves) hasSameFiles(ctx context.Context, sandboxes []record, path string) bool {
	return slices.ContainsFunc(mv.bases(ctx, sandboxes), func(base tree.Hash) bool {
		c := mv.compare(ctx, base, path)
		return c.sampled > 0 && 2*c.sameTime >= c.sampled
	})
}

// bases returns the project as its sandboxes last saw it, leaving out those that cannot be read.
func (mv Moves) bases(ctx context.Context, sandboxes []record) (bases []tree.Hash) {
	for _, r := range sandboxes {
		if head, _ := mv.records.history(r.identity).Recent(ctx, 1); len(head) > 0 && !slices.Contains(bases, head[0].Base) {
			bases = append(bases, head[0].Base)
		}
	}
	return bases
}

// fileCounts counts the files of a stored state that a folder has too. Each count is part of the one before.
type fileCounts struct{ sampled, present, sameSize, sameTime int }

func (mv Moves) compare(ctx context.Context, state tree.Hash, path string) (c fileCounts) {
	objects := mv.store.Checkpoints("")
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

// followMove points the records of a project's sandboxes at its folder. Their environments still have the old
// path, so the next call to each rebuilds it.
func (mv Moves) followMove(ctx context.Context, sandboxes []record, path string) (notice string, err error) {
	for _, r := range sandboxes {
		from := r.Project
		if from == string([]rune(path)) { // as JSON keeps it
			continue
		}
		notice = MovedNotice(from, path)
		err = errors.Join(err, mv.records.update(ctx, r, func(r *record) {
			r.ProjectID, r.Project, r.Bind = r.projectID(), path, config.Rebase(r.Bind, from, path)
			for i, mount := range r.Mounts {
				r.Mounts[i] = config.Rebase(mount, from, path)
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
func (mv Moves) Adopt(ctx context.Context, cfg *config.Loaded, former string) ([]string, error) {
	path := cfg.Config.Workspace.Source.Path
	if path == "" {
		return nil, errs.InvalidArgument.Errorf("workspace.source is not a folder, so its sandboxes never move")
	}
	projects, err := mv.folderSandboxes(ctx, "")
	if err != nil {
		return nil, err
	}
	own, adopted := projects[Scope(cfg)], projects[digest(former)]
	for _, sandboxes := range projects {
		if adopted == nil && sandboxes[0].Project == former {
			adopted = sandboxes
		}
	}
	switch {
	case adopted == nil:
		return nil, errs.NotFound.Errorf("no project at %s has sandboxes; `sandbox-mcp gc --dry-run` names those that have lost their folder", former)
	case len(own) > 0 && own[0].Scope != adopted[0].Scope:
		return nil, errs.Conflict.Errorf("this folder has sandboxes of its own (%s); apply their work, and destroy them with `sandbox-mcp rm` first",
			strings.Join(namesOf(own), ", "))
	}
	if err := cfg.Places.Adopt(adopted[0].projectID(), path); err != nil {
		return nil, err
	}
	_, err = mv.followMove(ctx, adopted, path)
	return namesOf(adopted), err
}

// lostFolderNote says where to look for a sandbox whose project is no longer where it was, or returns "".
func (r record) lostFolderNote(known config.KnownProjects) string {
	project := known.Get(r.projectID())
	gone := fileid.Of(r.Project) == fileid.ID{} || project.ID != "" && !project.Folder.IsAt(project.Path)
	if r.Tenant != "" || r.Project == "" || !gone {
		return ""
	}
	return fmt.Sprintf("The sandbox %q belongs to %s, which was moved or deleted. Run `sandbox-mcp adopt %s` where the project is now, "+
		"or in an empty folder to use diff, cp and rm.", r.Name, r.Project, text.Join([]string{r.projectID()}))
}
