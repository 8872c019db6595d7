package harness

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"reflect"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service/agents"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
)

const (
	markerName = ".sandbox-mcp-projected"
	// failureTail is how much of a failed command's output is shown.
	failureTail = 2000
	// maxRead bounds a file that is read back from the sandbox.
	maxRead = 1 << 20
)

// A file is projected to an absolute path.
type file struct {
	Path, Content string
	Existing      existing
	Executable    bool
}

// existing says what becomes of a file that the image, the set-up or the harness has put there.
type existing int

const (
	replace existing = iota
	extend
	keep
)

// A projection is the content of the marker: what has been put in the home folder, so that it can be taken out again.
type projection struct {
	Definition   string   `json:"definition"` // "" until all is there
	Paths        []string `json:"paths,omitempty"`
	Instructions string   `json:"instructions,omitempty"`
	Plugins      []string `json:"plugins,omitempty"`
}

// project replaces an earlier projection. The next run finishes what a failed one began.
func project(ctx context.Context, r *run) error {
	files, err := r.plannedFiles()
	if err != nil {
		return err
	}
	marker, definition := path.Join(r.folder, markerName), r.definition(files)
	content, err := r.read(ctx, marker)
	if err != nil {
		return err
	}
	var old projection
	_ = json.Unmarshal([]byte(content), &old) // Then nothing is known of an earlier one.
	if old.Definition == definition {
		return nil
	}
	if err := r.removeProjection(ctx, old); err != nil {
		return err
	}
	err = r.projectRepositories(ctx, files)
	for i := 0; i < len(files) && err == nil; i++ {
		err = r.projectFile(ctx, files[i])
	}
	if err == nil {
		err = r.installPlugins(ctx)
	}
	if err == nil {
		r.projected.Definition = definition
	} else if content == "" && reflect.ValueOf(r.projected).IsZero() {
		return err
	}
	return cmp.Or(err, r.write(ctx, marker, encode(r.projected)+"\n"))
}

// removeProjection takes out the files of an earlier projection, and the plugins that are no longer wanted.
func (r *run) removeProjection(ctx context.Context, old projection) error {
	for _, name := range old.Paths {
		if !path.IsAbs(name) || r.inWorkspace(name) || tree.Within(r.Root, path.Clean(name)) {
			continue
		}
		if _, err := wire.Remove.Call(ctx, r.Session, wire.RemoveRequest{Path: wire.Path{Name: name}, All: true}); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if old.Instructions != "" {
		name := path.Join(r.folder, r.instructionsFile)
		content, err := r.read(ctx, name)
		if before, after, found := strings.Cut(content, old.Instructions); found {
			err = r.write(ctx, name, strings.TrimSuffix(before, "\n")+after)
		}
		if err != nil {
			return err
		}
	}
	for _, plugin := range old.Plugins {
		switch {
		case slices.Contains(r.plugins(), plugin):
			r.projected.Plugins = append(r.projected.Plugins, plugin)
		case r.removePlugin == nil || isMarketplace(plugin): // It offers plugins, and loads none.
		default:
			if err := r.pluginCommand(ctx, r.removePlugin, plugin); err != nil {
				r.note(fmt.Sprintf("The plugin %s is no longer configured, but could not be removed: %v", plugin, err))
			}
		}
	}
	return nil
}

// plannedFiles lists the user's own files first, so that the configuration's replace them.
func (r *run) plannedFiles() ([]file, error) {
	workspace := &r.Config.Config.Workspace
	own, files := r.ownFiles()
	if instructions := strings.TrimSpace(strings.TrimSpace(own) + "\n\n" + strings.TrimSpace(workspace.Instructions)); instructions != "" {
		files = append(files, file{Path: path.Join(r.folder, r.instructionsFile), Content: instructions + "\n", Existing: extend})
	}
	for i, skill := range workspace.Skills {
		if skill.File == "" {
			continue
		}
		f, err := r.skillFile(skill)
		if err != nil {
			return nil, fmt.Errorf("workspace.skills[%d]: %w", i, err)
		}
		files = append(files, f)
	}
	if r.files != nil {
		files = append(files, r.files(r)...)
	}
	return files, nil
}

// definition is a digest of all that is projected.
func (r *run) definition(files []file) string {
	parts := []string{encode(files), encode(r.plugins()), r.Environment}
	for _, skill := range r.Config.Config.Workspace.Skills {
		if skill.Git != "" {
			parts = append(parts, repositoryName(skill.Git), skill.Ref)
		}
	}
	return tree.Sum([]byte(encode(parts))).String()
}

func (r *run) projectFile(ctx context.Context, f file) error {
	switch f.Existing {
	case replace:
		r.projected.Paths = append(r.projected.Paths, f.Path)
	case keep:
		if _, err := wire.Lstat.Call(ctx, r.Session, wire.Path{Name: f.Path}); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	case extend:
		r.projected.Instructions = f.Content
		old, err := r.read(ctx, f.Path)
		if err != nil || strings.Contains(old, f.Content) {
			return err
		}
		if old != "" {
			f.Content = strings.TrimRight(old, "\n") + "\n\n" + f.Content
		}
	}
	if f.Executable {
		_, err := wire.Write.Call(ctx, r.Session, wire.WriteRequest{Path: wire.Path{Name: f.Path}, Content: []byte(f.Content), Mode: new(fs.FileMode(0o755))})
		return err
	}
	return r.write(ctx, f.Path, f.Content)
}

// read takes a missing file for an empty one.
func (r *run) read(ctx context.Context, name string) (string, error) {
	reader, info, err := wire.Open(ctx, r.Session, wire.OpenRequest{Path: wire.Path{Name: name}})
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	} else if err != nil {
		return "", fmt.Errorf("read the settings of %s: %w", r.Title, err)
	}
	defer reader.Close()
	if info.Size > maxRead {
		return "", errs.LimitExceeded.Errorf("%s in the sandbox is larger than %s; shorten or remove it", name, text.Size(maxRead))
	}
	raw, err := io.ReadAll(io.LimitReader(reader, maxRead))
	return string(raw), err
}

func (r *run) write(ctx context.Context, name, content string) error {
	if _, err := wire.Write.Call(ctx, r.Session, wire.WriteRequest{Path: wire.Path{Name: name}, Content: []byte(content)}); err != nil {
		return fmt.Errorf("write the settings of %s: %w", r.Title, err)
	}
	return nil
}

// plugins returns this harness's: those with its name and a colon before them, and those with none.
func (r *run) plugins() (plugins []string) {
	for _, plugin := range r.Config.Config.Workspace.Plugins {
		if owner, rest, _ := strings.Cut(plugin, ":"); owner == r.Name {
			plugins = append(plugins, rest)
		} else if !slices.Contains(Names(), owner) {
			plugins = append(plugins, plugin)
		}
	}
	return plugins
}

func isMarketplace(plugin string) bool { return strings.Contains(plugin, "/") }

func (r *run) installPlugins(ctx context.Context) error {
	for _, plugin := range r.plugins() {
		if r.addPlugin == nil || slices.Contains(r.projected.Plugins, plugin) {
			continue
		}
		words := r.addPlugin
		if isMarketplace(plugin) {
			words = r.addMarketplace
		}
		if err := r.pluginCommand(ctx, words, plugin); err != nil {
			return err
		}
		r.projected.Plugins = append(r.projected.Plugins, plugin)
	}
	return nil
}

func (r *run) pluginCommand(ctx context.Context, words []string, plugin string) error {
	r.Progress("plugin: " + text.Line(plugin))
	command := r.launch.Command
	command.Argv, command.TTY = slices.Concat([]string{r.Name}, words, []string{"--", plugin}), false
	result, err := wire.Exec.Call(ctx, r.Session, command)
	if err != nil || result.ExitCode == 0 {
		return err
	}
	lines := []string{text.Tail(strings.TrimSpace(result.Stdout+result.Stderr), failureTail)}
	for _, notice := range result.Notices {
		lines = append(lines, notice.Text)
	}
	return errs.Unavailable.Errorf("`%s` failed with exit code %d; mend workspace.plugins, or allow its hosts, and run again. Its output ends:\n%s",
		text.Join(command.Argv), result.ExitCode, strings.Join(lines, "\n"))
}

// loneSkill names a manifest that is given without a folder.
const loneSkill = "workspace"

func (r *run) skillPath(parts ...string) string {
	return path.Join(r.folder, "skills", path.Join(parts...))
}

// skillFile places a file among the harness's skills, or with ~/ anywhere in the home folder.
func (r *run) skillFile(skill config.Skill) (file, error) {
	name, inHome := strings.CutPrefix(skill.File, "~/")
	name = path.Clean(name)
	target := r.skillPath(name)
	switch stem, isMarkdown := strings.CutSuffix(name, ".md"); {
	case inHome:
		target = path.Join(r.home, name)
	case name == agents.Manifest:
		target = r.skillPath(loneSkill, agents.Manifest)
	case !strings.Contains(name, "/") && (isMarkdown || path.Ext(name) == ""):
		target = r.skillPath(stem, agents.Manifest)
	}
	if name == "." || !fs.ValidPath(name) || r.inWorkspace(target) {
		return file{}, errs.InvalidArgument.Errorf("%q is no place for a skill; give a path such as review/%s, or one that starts with ~/ and lies outside the workspace", skill.File, agents.Manifest)
	}
	return file{Path: target, Content: skill.Content}, nil
}

// repositoryName is the last part of a URL, which holds no credential.
func repositoryName(url string) string {
	url = strings.TrimSuffix(strings.TrimRight(strings.TrimSuffix(strings.TrimRight(url, "/"), ".git"), "/"), ".")
	if name := url[strings.LastIndexAny(url, "/:@")+1:]; name != "" && name != "." {
		return name
	}
	return loneSkill
}

func (r *run) projectRepositories(ctx context.Context, files []file) error {
	taken := map[string]bool{}
	for _, f := range files {
		if name := path.Base(path.Dir(f.Path)); f.Path == r.skillPath(name, agents.Manifest) {
			taken[name] = true
		}
	}
	for i, skill := range r.Config.Config.Workspace.Skills {
		if skill.Git == "" {
			continue
		}
		r.Progress("skills: " + text.Line(repositoryName(skill.Git)))
		if err := r.projectRepository(ctx, skill, taken); err != nil {
			return fmt.Errorf("workspace.skills[%d]: %w", i, err)
		}
	}
	return nil
}

// projectRepository clones on the host, so that the token stays there.
func (r *run) projectRepository(ctx context.Context, skill config.Skill, taken map[string]bool) error {
	token, err := skill.Secret.Resolve()
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "sandbox-mcp-skills-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := gitrepo.Clone(ctx, gitrepo.Source{URL: skill.Git, Ref: skill.Ref, Token: token, Depth: 1}, dir); err != nil {
		return err
	}
	clone, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer clone.Close()
	if err := clone.RemoveAll(".git"); err != nil {
		return err
	}
	folders, err := findSkills(clone.FS())
	if err != nil {
		return err
	}
	if len(folders) == 0 {
		folders = []string{"."}
		r.note(fmt.Sprintf("The repository %s has no %s, so %s will not offer it as a skill.", repositoryName(skill.Git), agents.Manifest, r.Title))
	}
	for _, folder := range folders {
		name := path.Base(folder)
		if folder == "." {
			name = repositoryName(skill.Git)
		}
		if taken[name] {
			r.note(fmt.Sprintf("There are several skills named %s; only the first is used.", name))
			continue
		}
		taken[name] = true
		r.projected.Paths = append(r.projected.Paths, r.skillPath(name))
		if err := r.upload(ctx, clone.FS(), folder, r.skillPath(name)); err != nil {
			return err
		}
	}
	return nil
}

// findSkills lists the outermost folders that hold a manifest.
func findSkills(files fs.FS) (folders []string, _ error) {
	err := fs.WalkDir(files, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		if _, missing := fs.Lstat(files, path.Join(name, agents.Manifest)); missing == nil {
			folders = append(folders, name)
			return fs.SkipDir
		}
		return nil
	})
	return folders, err
}

// upload copies a link as a link, so that a repository cannot have the host read anything else.
func (r *run) upload(ctx context.Context, files fs.FS, folder, to string) error {
	files, err := fs.Sub(files, folder)
	if err != nil {
		return err
	}
	return fs.WalkDir(files, ".", func(name string, entry fs.DirEntry, err error) error {
		target := wire.Path{Name: path.Join(to, name)}
		switch {
		case err != nil:
		case entry.IsDir():
			_, err = wire.Mkdir.Call(ctx, r.Session, wire.MkdirRequest{Path: target})
		case entry.Type() == fs.ModeSymlink:
			link := wire.SymlinkRequest{Path: target}
			if link.Target, err = fs.ReadLink(files, name); err == nil {
				_, err = wire.Symlink.Call(ctx, r.Session, link)
			}
		default:
			err = r.uploadFile(ctx, files, name, target)
		}
		return err
	})
}

func (r *run) uploadFile(ctx context.Context, files fs.FS, name string, target wire.Path) error {
	content, err := files.Open(name)
	if err != nil {
		return err
	}
	defer content.Close()
	info, err := content.Stat()
	if err == nil {
		_, err = wire.Create(ctx, r.Session, wire.CreateRequest{Path: target, Mode: new(info.Mode().Perm())}, content)
	}
	return err
}
