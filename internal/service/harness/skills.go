package harness

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
)

const (
	// manifest makes a folder a skill, for every harness.
	manifest = "SKILL.md"
	// loneSkill names a manifest that is given without a folder.
	loneSkill = "workspace"
)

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
	case name == manifest:
		target = r.skillPath(loneSkill, manifest)
	case !strings.Contains(name, "/") && (isMarkdown || path.Ext(name) == ""):
		target = r.skillPath(stem, manifest)
	}
	if name == "." || !fs.ValidPath(name) || r.inWorkspace(target) {
		return file{}, errs.InvalidArgument.Errorf("%q is no place for a skill; give a path such as review/%s, or one that starts with ~/ and lies outside the workspace", skill.File, manifest)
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

func (r *run) projectRepositories(ctx context.Context) error {
	taken := map[string]bool{}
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
		r.note(fmt.Sprintf("The repository %s has no %s, so %s will not offer it as a skill.", repositoryName(skill.Git), manifest, r.title))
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
		if _, missing := fs.Lstat(files, path.Join(name, manifest)); missing == nil {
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
