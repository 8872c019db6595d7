package docker

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	dockerfileName = ".sandbox-mcp.Dockerfile" // in the context that is sent
	ignoreName     = ".dockerignore"
	buildTail      = 3000 // how much of a failed build's output is shown
)

// PrepareImage implements [provider.Provider].
func (p *Provider) PrepareImage(ctx context.Context, spec provider.Spec, build *provider.Build) error {
	if err := p.ping(ctx); err != nil {
		return err
	}
	if !strings.HasPrefix(spec.Image, provider.BuiltImages) {
		_, err := p.image(ctx, spec)
		return err
	}
	_, err := p.api.ImageInspect(ctx, spec.Image)
	switch {
	case !cerrdefs.IsNotFound(err):
		return p.failed("find the image "+spec.Image, err)
	case build == nil:
		return errs.Unavailable.Errorf("the image %s was built here, but is no longer on the Docker engine at %s; call again to build the project's present one", spec.Image, p.endpoint.host)
	}
	return p.build(ctx, spec, build)
}

// build runs the docker command, since only that can drive BuildKit, which many Dockerfiles need. It sends a context of
// its own making, so that the Dockerfile is the one that was trusted, and no secret's file can get into the image.
func (p *Provider) build(ctx context.Context, spec provider.Spec, build *provider.Build) error {
	program, err := exec.LookPath("docker")
	if err != nil {
		return errs.Unavailable.Errorf("building the project's image needs the docker command, which is not on PATH; install it")
	}
	engine := "--host=" + p.endpoint.host
	if p.endpoint.context != "" {
		engine = "--context=" + p.endpoint.context
	}
	args := []string{engine, "build", "--force-rm", "--file=" + dockerfileName, "--tag=" + spec.Image, "--target=" + build.Target}
	flags, env := buildArgs(build.Args)
	log := &buildLog{spec: spec}
	command := exec.CommandContext(ctx, program, slices.Concat(args, flags, []string{"-"})...)
	command.Env = append(os.Environ(), env...)
	command.Stdout, command.Stderr, command.WaitDelay = log, log, time.Second
	// The command passes an interrupt on to its builder, and WaitDelay kills one that goes on.
	command.Cancel = func() error { return command.Process.Signal(os.Interrupt) }
	input, err := command.StdinPipe()
	if err == nil {
		err = command.Start()
	}
	if err != nil {
		return errs.Unavailable.Errorf("run %s: %w", program, err)
	}
	spec.Report(buildStep, 0, 0)
	errSend := writeContext(input, build)
	// An archive that was cut short may still look whole, and must not be built.
	unreadable := errSend != nil && !errors.Is(errSend, syscall.EPIPE)
	if unreadable {
		_ = command.Process.Kill() // It may have ended already.
	}
	_ = input.Close() // Wait reports a command that did not take it all.
	err = command.Wait()
	switch {
	case ctx.Err() != nil:
		return fmt.Errorf("%s: %w", buildStep, ctx.Err())
	case unreadable:
		return errs.Unavailable.Errorf("cannot read the files for the project's image: %w; add that path to %s", errSend, filepath.Join(build.Context, ignoreName))
	case err != nil:
		return errs.Unavailable.Errorf("the project's image did not build; mend its Dockerfile. The output ends:\n%s",
			strings.TrimSpace(text.Tail(string(log.tail), buildTail)))
	}
	return nil
}

// buildArgs returns the flags and the variables that give the docker command a build's arguments. Any user can read a
// flag, so a value goes in a variable where that cannot steer the command or its helpers, as PATH or BASH_ENV would:
// where this process has that variable already, or where the name is a credential's.
func buildArgs(args map[string]string) (flags, env []string) {
	credential := regexp.MustCompile(`(?i)^\w*(TOKEN|SECRET|PASSWORD|PASSWD|_PASS|KEY|_PAT|_AUTH|INDEX_URL)$`)
	for _, name := range slices.Sorted(maps.Keys(args)) {
		assignment := name + "=" + args[name]
		if own, set := os.LookupEnv(name); set && own == args[name] || credential.MatchString(name) {
			flags, env = append(flags, "--build-arg="+name), append(env, assignment)
		} else {
			flags = append(flags, "--build-arg="+assignment)
		}
	}
	return flags, env
}

const buildStep = "building the project's image"

// A buildLog keeps the end of a build's output, and reports that the build is alive.
type buildLog struct {
	spec provider.Spec
	tail []byte
}

func (l *buildLog) Write(p []byte) (int, error) {
	l.tail = append(l.tail[max(0, len(l.tail)-buildTail):], p...)
	l.spec.Report(buildStep, 0, 0)
	return len(p), nil
}

// writeContext writes the archive that a build starts from.
func writeContext(w io.Writer, build *provider.Build) error {
	archive := tar.NewWriter(w)
	// An engine removes from the context those of these two files that the second names.
	for _, file := range [][2]string{{dockerfileName, build.Dockerfile}, {ignoreName, dockerfileName + "\n" + ignoreName + "\n"}} {
		if err := archive.WriteHeader(&tar.Header{Name: file[0], Mode: 0o644, Size: int64(len(file[1]))}); err != nil {
			return err
		}
		if _, err := io.WriteString(archive, file[1]); err != nil {
			return err
		}
	}
	if build.Context != "" {
		if err := addFolder(archive, build); err != nil {
			return err
		}
	}
	return archive.Close()
}

// addFolder adds the files of the context that its .dockerignore admits. It follows no link.
func addFolder(archive *tar.Writer, build *provider.Build) error {
	rules, err := config.ReadText(filepath.Join(build.Context, ignoreName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	patterns, errRead := ignorefile.ReadAll(strings.NewReader(rules))
	matcher, err := patternmatcher.New(patterns)
	if err = cmp.Or(errRead, err); err != nil {
		return fmt.Errorf("%s: %w", ignoreName, err)
	}
	return filepath.WalkDir(build.Context, func(path string, entry fs.DirEntry, errWalk error) error {
		name, _ := filepath.Rel(build.Context, path) // It lies below.
		if name == "." {
			return errWalk
		}
		ignored, err := matcher.MatchesOrParentMatches(name)
		omitted := name == dockerfileName || name == ignoreName || build.Omits(path, entry.IsDir())
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (omitted || ignored && !matcher.Exclusions()):
			return fs.SkipDir
		case omitted || ignored:
			return nil
		case errWalk != nil:
			return errWalk
		}
		return addEntry(archive, path, name, entry)
	})
}

func addEntry(archive *tar.Writer, path, name string, entry fs.DirEntry) error {
	if entry.Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 {
		return nil // It is a socket, a pipe or a device.
	}
	info, err := entry.Info()
	if err != nil {
		return err
	}
	target, _ := os.Readlink(path) // Only a link has one.
	header, err := tar.FileInfoHeader(info, target)
	if err != nil {
		return err
	}
	header.Name, header.Uid, header.Gid, header.Uname, header.Gname = name, 0, 0, "", ""
	if err := archive.WriteHeader(header); err != nil || !info.Mode().IsRegular() {
		return err
	}
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err = io.CopyN(archive, file, header.Size); errors.Is(err, io.EOF) {
		return fmt.Errorf("%s shrank while it was read", path)
	}
	return err
}
