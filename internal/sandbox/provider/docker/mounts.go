package docker

import (
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/docker/docker/api/types/mount"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

// volume starts empty, whatever the image has at target.
func (plan *plan) volume(name, target string) mount.Mount {
	return mount.Mount{
		Type: mount.TypeVolume, Source: name, Target: target,
		VolumeOptions: &mount.VolumeOptions{NoCopy: true, Labels: map[string]string{labelID: plan.spec.ID}},
	}
}

// bind leaves out the mounts below a read-only path, which older engines would show writable.
func bind(source, target string, readOnly bool) mount.Mount {
	return mount.Mount{Type: mount.TypeBind, Source: source, Target: target, ReadOnly: readOnly, BindOptions: &mount.BindOptions{NonRecursive: readOnly}}
}

// links reports whether /workspace can be a link to the workspace.
func (plan *plan) links() bool {
	return !tree.Within(plan.spec.Root, provider.DefaultRoot) && !plan.mountsTwice()
}

// mountsTwice reports whether the image has a volume where the link would be.
func (plan *plan) mountsTwice() bool {
	for name := range plan.image.volumes {
		if tree.Within(path.Clean(name), provider.DefaultRoot) {
			return !tree.Within(plan.spec.Root, provider.DefaultRoot)
		}
	}
	return false
}

// userMounts gives the workspace, and the paths of this machine that the spec names.
func (plan *plan) userMounts() (mounts []mount.Mount, err error) {
	spec, hidden := plan.spec, slices.Clip(provider.RealPaths(plan.spec.Hidden))
	for _, name := range spec.Mounts {
		if _, err := os.Stat(name); err != nil || !filepath.IsAbs(name) {
			return nil, errs.InvalidArgument.Errorf("%s is not an absolute path that exists; take it out of workspace.mounts", name)
		}
		source, _ := filepath.EvalSymlinks(name)
		if source == "/" || slices.ContainsFunc(hidden, func(path string) bool { return tree.Within(source, path) }) {
			return nil, errs.InvalidArgument.Errorf("workspace.mounts names %s, which a sandbox must not see; name another folder", name)
		}
		mounts = append(mounts, bind(name, filepath.Clean(name), true))
		for _, m := range covers(source, name, provider.RealPaths(append(hidden, spec.Project))) {
			if !tree.Within(m.Target, spec.Root) { // The workspace is there instead.
				mounts = append(mounts, m)
			}
		}
	}
	workspace := []mount.Mount{plan.volume(workVolume(spec.ID), "")}
	if spec.Bind != "" {
		if workspace, err = boundWorkspace(spec); err != nil {
			return nil, err
		}
		// Cover only folders. A hidden file in the project is its configuration, which stays visible.
		source, _ := filepath.EvalSymlinks(spec.Bind)
		workspace = append(workspace, slices.DeleteFunc(covers(source, "", hidden), func(m mount.Mount) bool { return m.Type != mount.TypeTmpfs })...)
	}
	roots := []string{spec.Root}
	if plan.mountsTwice() {
		roots = append(roots, provider.DefaultRoot)
	}
	for _, root := range roots {
		for _, m := range workspace {
			m.Target = path.Join(root, m.Target)
			mounts = append(mounts, m)
		}
	}
	// An engine refuses two mounts at one path. The last counts, which is the workspace's.
	slices.Reverse(mounts)
	slices.SortStableFunc(mounts, func(a, b mount.Mount) int { return strings.Compare(a.Target, b.Target) })
	return slices.CompactFunc(mounts, func(a, b mount.Mount) bool { return a.Target == b.Target }), nil
}

// covers gives an empty file or folder for each hidden path in the folder source, which is shown at target.
func covers(source, target string, hidden []string) (mounts []mount.Mount) {
	holds := func(folder, path string) bool { return folder != path && tree.Within(path, folder) }
	for _, name := range hidden {
		covered := slices.ContainsFunc(hidden, func(outer string) bool { return holds(source, outer) && holds(outer, name) })
		info, err := os.Stat(name)
		if err != nil || covered || !holds(source, name) {
			continue
		}
		inside, _ := filepath.Rel(source, name) // Both are absolute.
		if info.IsDir() {
			mounts = append(mounts, mount.Mount{Type: mount.TypeTmpfs, Target: path.Join(target, inside), ReadOnly: true})
		} else {
			mounts = append(mounts, bind(os.DevNull, path.Join(target, inside), true))
		}
	}
	return mounts
}

// boundWorkspace gives mounts whose targets are relative to the workspace. Read-only ones come last.
func boundWorkspace(spec provider.Spec) ([]mount.Mount, error) {
	root, err := os.OpenRoot(spec.Bind)
	if err != nil {
		return nil, errs.InvalidArgument.Errorf("cannot use %s as the workspace: %w", spec.Bind, err)
	}
	defer root.Close()
	writable, frozen := []mount.Mount{bind(spec.Bind, "", false)}, []mount.Mount{}
	for _, given := range spec.ReadOnly {
		name, err := spec.InWorkspace(given)
		if err != nil {
			return nil, err
		}
		if strings.HasSuffix(given, "/") {
			_ = root.Mkdir(name, 0o755) // It exists, or its parent does not.
		}
		chain, err := chainTo(root, name)
		if err != nil {
			return nil, err
		}
		// Each folder on the way becomes a mount too, so that a command cannot rename it.
		for i, step := range chain {
			source := filepath.Join(spec.Bind, step)
			if i < len(chain)-1 {
				writable = append(writable, bind(source, step, false))
			} else {
				frozen = append(frozen, bind(source, step, true))
			}
		}
	}
	return append(writable, frozen...), nil
}

// chainTo lists the paths down to name, or none if that is absent. It ends early at a file in a folder's
// place, such as the .git of a worktree, which says where that folder is.
func chainTo(root *os.Root, name string) (chain []string, err error) {
	step := ""
	for part := range strings.SplitSeq(name, "/") {
		step = path.Join(step, part)
		info, err := root.Lstat(step)
		switch {
		case os.IsNotExist(err):
			return nil, nil
		case err != nil:
			return nil, errs.InvalidArgument.Errorf("cannot make %s read-only: %w", name, err)
		case info.Mode()&fs.ModeSymlink != 0:
			return nil, errs.InvalidArgument.Errorf("%s must be read-only, but is a link, which a container cannot hold in place; "+
				"replace the link, or use the strategy copy_on_write", step)
		}
		chain = append(chain, step)
		if !info.IsDir() {
			break
		}
	}
	return chain, nil
}
