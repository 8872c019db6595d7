package native

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/onhost"
	"sandbox-mcp/internal/support/errs"
)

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
	is := func(name, value string) bool {
		content, _ := fs.ReadFile(system, "proc/sys/"+name)
		return strings.TrimSpace(string(content)) == value
	}
	var raise []string
	for _, kind := range []string{"user", "mnt", "pid", "net", "ipc", "uts"} {
		if name := "max_" + kind + "_namespaces"; is("user/"+name, "0") {
			raise = append(raise, "user."+name+"=15000")
		}
	}
	switch {
	case len(raise) > 0:
		return "run `sudo sysctl -w " + strings.Join(raise, " ") + "`"
	case strings.Contains(cause, syscall.ENOSPC.Error()):
		return "stop some sandboxes or raise the limits that `sysctl user` shows"
	case strings.Contains(cause, syscall.ENOSYS.Error()):
		return "upgrade to Linux 5.12 or later"
	case is("kernel/unprivileged_userns_clone", "0"):
		return "run `sudo sysctl -w kernel.unprivileged_userns_clone=1`"
	case is("kernel/apparmor_restrict_unprivileged_userns", "1"):
		return "AppArmor restricts them, as Ubuntu 24.04 does by default: install the profile that `sandbox-mcp doctor` prints"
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
