package native

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/onhost"
	"sandbox-mcp/internal/support/errs"
)

// A Provider is a [provider.Provider].
type Provider struct {
	*onhost.Environments
	driver  *driver
	checked atomic.Bool
	shown   func() []string
}

// New returns a provider. It touches nothing until it is used.
func New(options Options) *Provider {
	d := &driver{Options: options, host: onhost.ParseVariables(options.Environ)}
	return &Provider{Environments: onhost.New(filepath.Join(options.StateDir, "native"), d), driver: d, shown: sync.OnceValue(d.shownFolders)}
}

// Connect implements [provider.Provider].
func (p *Provider) Connect(ctx context.Context, spec provider.Spec) (io.ReadWriteCloser, error) {
	stream, err := p.Environments.Connect(ctx, spec)
	if err != nil && ctx.Err() == nil && !spec.NoStart && !errors.Is(err, errs.NotFound) && !errors.Is(err, errs.InvalidArgument) {
		if blocked := p.driver.probe(ctx); blocked != nil {
			return nil, blocked
		}
	}
	return stream, err
}

// Close implements [provider.Provider].
func (p *Provider) Close() error {
	return errors.Join(p.Environments.Close(), p.driver.idMapper.close())
}

type driver struct {
	Options
	host     onhost.Variables
	idMapper idMapper
}

// settings are what the first process of a sandbox is told.
type settings struct {
	Mounts  []mount
	Environ []string
	Root    string
	State   string
	Linger  bool
	PIDs    int64
	Notes   []string

	// The process opens these itself. They are handles on State, and on the environment's folder that holds it.
	StateFD, FolderFD int
}

func (d *driver) Prepare(folder onhost.Folder, spec provider.Spec) error {
	plan, err := d.newMountPlan(folder, spec)
	if err != nil {
		return err
	}
	if err := errors.Join(os.Mkdir(folder.Path("home"), 0o700), os.Mkdir(folder.Path("tmp"), 0o700)); err != nil {
		return err
	}
	return errors.Join(os.Chmod(folder.Path("tmp"), 0o777|os.ModeSticky), plan.writeSettings())
}

func (d *driver) Command() (*exec.Cmd, error) {
	cmd, err := onhost.Command(d.Binary, InitCommand, []string{onhost.QuickStart})
	if err == nil {
		cmd.SysProcAttr = namespaces()
	}
	return cmd, err
}

func (d *driver) Settings(folder onhost.Folder, spec provider.Spec, pid int) (any, []*os.File, error) {
	plan, err := d.newMountPlan(folder, spec)
	if err != nil {
		return nil, nil, err
	}
	// Writing the settings adds mounts, so it gets a plan of its own. It may fail if commands have damaged the home
	// folder, which must not stop the start.
	if scratch, err := d.newMountPlan(folder, spec); err == nil {
		_ = scratch.writeSettings()
	}
	trees := plan.addSystem(func(path string) (*os.File, error) { return d.idMapper.mount(d.Binary, path) })
	groups, notes := limit(folder, pid, spec.Resources)
	err = plan.complete(groups)
	return settings{
		Mounts: plan.mounts, Environ: plan.variables.Environ(), Root: plan.root, State: folder.State(),
		Linger: spec.Linger, PIDs: pidLimit(spec.Resources.PIDs), Notes: append(plan.notes, notes...),
	}, trees, err
}

// End relies on the kernel, which ends a PID namespace with its first process.
func (*driver) End(ctx context.Context, guest *onhost.Process) error {
	return guest.End(ctx, syscall.SIGKILL)
}

func (*driver) Release(folder onhost.Folder) { removeGroups(folder) }

// namespaces creates the namespaces, with the user's own ids. The ambient capabilities let an ordinary user keep their
// rights in them across exec. Overlays need those that concern files, to copy entries up.
func namespaces() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{
		Setsid: true,
		Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID |
			unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: os.Geteuid(), HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: os.Getegid(), HostID: os.Getegid(), Size: 1}},
		AmbientCaps: []uintptr{
			unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_SETPCAP,
			unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER, unix.CAP_CHOWN, unix.CAP_FSETID,
		},
	}
}

// Shows implements [provider.Provider].
func (p *Provider) Shows(path string) bool { return withinAny(path, p.shown()...) }

// shownFolders lists the system's folders, and the user's toolchains and caches.
func (d *driver) shownFolders() []string {
	plan, err := d.newMountPlan("", provider.Spec{Root: workspaceLink})
	if err != nil {
		return []string{"/"}
	}
	found := plan.inspect()
	return slices.Concat(systemFolders(), found.Toolchains, found.Caches)
}

// probeArgument makes [Init] wait for the end of its input, try the steps that a system may forbid, and exit.
const probeArgument = "probe"

// Check implements [provider.Provider]. It remembers a success, but not a failure, which the user may mend.
func (p *Provider) Check(ctx context.Context, _ provider.Spec) error {
	if p.checked.Load() {
		return nil
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	err := p.driver.probe(ctx)
	p.checked.Store(err == nil)
	return err
}

func (d *driver) probe(ctx context.Context) error {
	cmd, err := d.Command()
	if err != nil {
		return err
	}
	var output bytes.Buffer
	cmd.Args, cmd.Stderr = append(cmd.Args, probeArgument), &output
	if err = cmd.Start(); err == nil {
		stop := context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })
		err = cmd.Wait()
		stop()
	}
	if err == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	cause := strings.TrimSpace(output.String())
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		cause = errno.Error()
		if errno == syscall.ENOENT {
			cause = err.Error()
		}
	} else if cause == "" {
		cause = err.Error()
	}
	return errs.Unavailable.Errorf("the native provider cannot use Linux namespaces here (%s); %s, or use the provider docker",
		cause, remedy(os.DirFS("/"), cause))
}

// remedy names the likeliest way to unblock namespaces on a system.
func remedy(system fs.FS, cause string) string {
	blocks := FindBlocks(system)
	switch {
	case len(blocks.Sysctls) > 0:
		return "run `sandbox-mcp doctor --fix`, or `sudo sysctl -w " + strings.Join(blocks.Sysctls, " ") + "`"
	case strings.Contains(cause, syscall.ENOSPC.Error()):
		return "stop some sandboxes or raise the limits that `sysctl user` shows"
	case strings.Contains(cause, syscall.ENOSYS.Error()):
		return "upgrade to Linux 5.12 or later"
	case blocks.AppArmor:
		return "AppArmor restricts them, as Ubuntu 24.04 does by default: run `sandbox-mcp doctor --fix` in a terminal " +
			"to install a profile that allows them, and then start this program again"
	}
	return "in a container, start it with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined " +
		"--security-opt systempaths=unconfined`; elsewhere allow user namespaces (sysctl, AppArmor or SELinux)"
}

// Inspect starts a trial sandbox with an empty workspace, and tells what it got. The project may be "".
func (p *Provider) Inspect(ctx context.Context, project string, resources provider.Resources) (found Inspection, err error) {
	// The trial lies where real sandboxes do, since overlays depend on that file system.
	if err := os.MkdirAll(p.driver.StateDir, 0o700); err != nil {
		return found, err
	}
	dir, err := os.MkdirTemp(p.driver.StateDir, "trial")
	if err != nil {
		return found, err
	}
	trial := onhost.New(dir, p.driver)
	spec := provider.Spec{ID: "trial", Root: workspaceLink, Project: project, Resources: resources}
	defer func() {
		err = errors.Join(err, trial.Destroy(context.WithoutCancel(ctx), spec.ID), trial.Close(), os.Remove(dir))
	}()
	if err := trial.Create(ctx, spec); err != nil {
		return found, err
	}
	stream, err := trial.Connect(ctx, spec)
	if err != nil {
		return found, err
	}
	info, err := provider.CallOnce(ctx, stream, wire.Info, wire.None{})
	if err != nil {
		return found, fmt.Errorf("reach a trial sandbox: %w", err)
	}
	plan, err := p.driver.newMountPlan(onhost.Folder(dir), spec)
	if err != nil {
		return found, err
	}
	found = plan.inspect()
	found.Limits, found.Notes = provider.Resources(info.Limits), info.Notes
	return found, nil
}

func (plan *mountPlan) inspect() (found Inspection) {
	for _, path := range systemFolders() {
		plan.add(mount{Kind: readOnly, Source: path, Target: path})
	}
	plan.add(mount{Kind: writable, Target: plan.home})
	plan.addToolchains()
	plan.sortAndPrune()
	for _, m := range plan.mounts {
		if m.Optional && m.Kind == readOnly || m.Kind == programs {
			found.Toolchains = append(found.Toolchains, m.Target)
		} else if m.Kind == overlay {
			found.Caches = append(found.Caches, m.Target)
		}
	}
	for _, file := range plan.user().Files(plan.variables["HOME"]) {
		found.Settings = append(found.Settings, file.Path)
	}
	return found
}
