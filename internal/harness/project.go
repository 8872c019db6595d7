package harness

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/text"
	"sandbox-mcp/internal/tree"
	"sandbox-mcp/internal/wire"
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
}

// existing says what becomes of a file that the image, the set-up or the harness has put there.
type existing int

const (
	replace existing = iota
	extend
	keep
)

// project writes the marker last, so that the next run finishes what a failed one began.
func project(ctx context.Context, r *run) error {
	files, err := r.plannedFiles()
	if err != nil {
		return err
	}
	marker, definition := path.Join(r.folder, markerName), r.definition(files)
	if done, err := r.read(ctx, marker); err != nil || done == definition {
		return err
	}
	if err := r.projectRepositories(ctx); err != nil {
		return err
	}
	for _, f := range files {
		if err := r.projectFile(ctx, f); err != nil {
			return err
		}
	}
	if err := r.installPlugins(ctx); err != nil {
		return err
	}
	return r.write(ctx, marker, definition)
}

func (r *run) plannedFiles() (files []file, _ error) {
	workspace := &r.Config.Config.Workspace
	if instructions := strings.TrimSpace(workspace.Instructions); instructions != "" {
		files = append(files, file{path.Join(r.folder, r.instructionsFile), instructions + "\n", extend})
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
	parts := []string{encode(files), encode(r.plugins())}
	for _, skill := range r.Config.Config.Workspace.Skills {
		if skill.Git != "" {
			parts = append(parts, repositoryName(skill.Git), skill.Ref)
		}
	}
	return tree.Sum([]byte(encode(parts))).String() + "\n"
}

func (r *run) projectFile(ctx context.Context, f file) error {
	switch f.Existing {
	case keep:
		if _, err := wire.Lstat.Call(ctx, r.Session, wire.Path{Name: f.Path}); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	case extend:
		old, err := r.read(ctx, f.Path)
		if err != nil || strings.Contains(old, f.Content) {
			return err
		}
		if old != "" {
			f.Content = strings.TrimRight(old, "\n") + "\n\n" + f.Content
		}
	}
	return r.write(ctx, f.Path, f.Content)
}

// read takes a missing file for an empty one.
func (r *run) read(ctx context.Context, name string) (string, error) {
	reader, info, err := wire.Open(ctx, r.Session, wire.OpenRequest{Path: wire.Path{Name: name}})
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	} else if err != nil {
		return "", fmt.Errorf("read the settings of %s: %w", r.title, err)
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
		return fmt.Errorf("write the settings of %s: %w", r.title, err)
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

func (r *run) installPlugins(ctx context.Context) error {
	if r.addPlugin == nil {
		return nil
	}
	for _, plugin := range r.plugins() {
		r.Progress("plugin: " + text.Line(plugin))
		command, words := r.launch.Command, r.addPlugin
		if strings.Contains(plugin, "/") {
			words = r.addMarketplace
		}
		command.Argv, command.TTY = slices.Concat([]string{r.Name}, words, []string{"--", plugin}), false
		result, err := wire.Exec.Call(ctx, r.Session, command)
		if err != nil {
			return err
		}
		if result.ExitCode != 0 {
			lines := []string{text.Tail(strings.TrimSpace(result.Stdout+result.Stderr), failureTail)}
			for _, notice := range result.Notices {
				lines = append(lines, notice.Text)
			}
			return errs.Unavailable.Errorf("`%s` failed with exit code %d; mend workspace.plugins, or allow its hosts, and run again. Its output ends:\n%s",
				text.Join(command.Argv), result.ExitCode, strings.Join(lines, "\n"))
		}
	}
	return nil
}
