package docker

import (
	"archive/tar"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"strings"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	"github.com/docker/docker/api/types/system"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/guestbin"
	"sandbox-mcp/internal/support/errs"
)

const (
	stateFolder   = "/.sandbox-mcp-state"
	privateFolder = "vault" // in stateFolder; nobody can list it, and the folder in it has the secret as its name
	socketName    = "@sandbox-mcp"
	lingerFlag    = "--linger"
	hostname      = "sandbox"

	sharedMemory = 1 << 30 // browsers fail with an engine's 64 MiB; what is used counts as memory
)

// A plan is everything that a new container is made from.
type plan struct {
	spec    provider.Spec
	image   imageInfo
	account account
	limits  container.Resources
	mounts  []mount.Mount
	secret  string
	usual   string // the path that spec.Root had, if the workspace was moved from there
	pids    int64  // a bound for the guest to hold, if the engine cannot
}

// Create implements [provider.Provider].
func (p *Provider) Create(ctx context.Context, spec provider.Spec) error {
	if err := p.Check(ctx, spec); err != nil {
		return err
	}
	if _, err := p.api.ContainerInspect(ctx, containerName(spec.ID)); err == nil {
		return errs.Conflict.Errorf("the container %s exists; destroy it first", containerName(spec.ID))
	} else if !cerrdefs.IsNotFound(err) {
		return p.failed("look for the container", err)
	}
	plan, err := p.plan(ctx, spec)
	if err != nil {
		return err
	}
	// Removing a container by hand leaves its volumes.
	if err := p.removeVolumes(ctx, spec.ID); err != nil {
		return err
	}
	// The request is not cancelled with ctx. The engine would carry on with it, and make the container after the
	// clean-up.
	detached, cancel := detach(ctx)
	defer cancel()
	made, err := p.api.ContainerCreate(detached, plan.config(), plan.hostConfig(p.options.Runtime), nil, nil, containerName(spec.ID))
	if err != nil && nameTaken(err) {
		return errs.Conflict.Errorf("the container %s exists; destroy it first", containerName(spec.ID))
	} else if err == nil {
		err = errors.Join(checkWarnings(made.Warnings), p.checkRuntime(ctx, made.ID), p.createFolders(ctx, made.ID, plan))
	}
	if err != nil {
		undo, cancel := detach(ctx)
		defer cancel()
		return errors.Join(p.failed("make a container of "+spec.Image, err), p.Destroy(undo, spec.ID))
	}
	return nil
}

func (p *Provider) plan(ctx context.Context, spec provider.Spec) (_ *plan, err error) {
	spec.Root = path.Clean(spec.Root)
	if !path.IsAbs(spec.Root) || spec.Root == "/" || strings.HasPrefix(spec.Root, guestFolder) {
		return nil, errs.InvalidArgument.Errorf("the workspace cannot be at %q in a container; set workspace.root to a path such as %s", spec.Root, provider.DefaultRoot)
	}
	if !p.endpoint.local() && (spec.Bind != "" || len(spec.Mounts) > 0) {
		return nil, errs.InvalidArgument.Errorf("the Docker engine at %s cannot see this machine's folders; "+
			"use the strategy copy_on_write and no workspace.mounts, or a local engine", p.endpoint.host)
	}
	engine := p.info.Load()
	guest, err := guestbin.Find(p.options.Binary, engine.Architecture)
	if err != nil {
		return nil, err
	}
	plan := &plan{spec: spec, secret: rand.Text()}
	if plan.limits, err = limitsFor(spec.Resources, engine); err != nil {
		return nil, err
	}
	if plan.image, err = p.image(ctx, spec); err != nil {
		return nil, err
	}
	if plan.limits.PidsLimit == nil {
		plan.pids = provider.DefaultPIDs(engine.NCPU)
	}
	if plan.account, err = p.account(ctx, spec, plan.image, engine); err != nil {
		return nil, err
	}
	if root := spec.RealRoot(cmp.Or(plan.account.home, plan.account.ownHome)); root != spec.Root {
		plan.spec.Root, plan.usual = root, spec.Root
	}
	if plan.mounts, err = plan.userMounts(); err != nil {
		return nil, err
	}
	plan.mounts = append(plan.mounts, guestMount(p.guestVolume(guest, engine, spec.Labels[provider.LabelStore]), true), plan.volume(stateVolume(spec.ID), stateFolder))
	return plan, nil
}

func (plan *plan) config() *container.Config {
	spec := plan.spec
	encoded, _ := json.Marshal(spec.Labels) // Text cannot fail.
	labels := map[string]string{labelID: spec.ID, labelSpec: string(encoded)}
	// These are for `docker ps --filter`. Other names could steer programs that watch the engine.
	for _, name := range []string{provider.LabelPrefix + "name", provider.LabelPrefix + "project"} {
		labels[name] = spec.Labels[name]
	}
	args := []string{"guest", "serve", "--root", spec.Root, "--state", path.Join(stateFolder, privateFolder), "--socket", socketName, "--guarded", "--close-parents", "--container"}
	if plan.pids > 0 {
		args = append(args, fmt.Sprint("--pids=", plan.pids))
	}
	if spec.Linger {
		args = append(args, lingerFlag)
	}
	env := []string{wire.SecretVariable + "=" + plan.secret}
	if plan.account.home != "" {
		env = append(env, "HOME="+plan.account.home)
	}
	return &container.Config{
		Image: spec.Image, Entrypoint: []string{guestPath}, Cmd: args, Env: env, User: plan.account.name, WorkingDir: "/",
		Hostname: hostname, Labels: labels, StopSignal: "SIGKILL", StopTimeout: new(0),
		// A health check would be a process that the engine starts, with the secret.
		Healthcheck: &container.HealthConfig{Test: []string{"NONE"}},
	}
}

func (plan *plan) hostConfig(runtime string) *container.HostConfig {
	return &container.HostConfig{
		NetworkMode: "none", IpcMode: container.IPCModePrivate, CapDrop: []string{"ALL"}, SecurityOpt: []string{"no-new-privileges"},
		ExtraHosts: []string{hostname + ":127.0.0.1"}, Init: new(false), ShmSize: sharedMemory,
		Runtime: runtime, Resources: plan.limits, Mounts: plan.mounts,
	}
}

// checkRuntime catches an engine that accepts a runtime and does not use it, as Podman does.
func (p *Provider) checkRuntime(ctx context.Context, id string) error {
	if p.options.Runtime == "" || p.options.Runtime == p.info.Load().DefaultRuntime {
		return nil
	}
	c, err := p.api.ContainerInspect(ctx, id)
	if err == nil && (c.ContainerJSONBase == nil || c.HostConfig == nil || c.HostConfig.Runtime != p.options.Runtime) {
		return fmt.Errorf("it does not confirm the runtime %q; make that the engine's default", p.options.Runtime)
	}
	return err
}

// createFolders makes the folders and links that the guest cannot make, since it has no more rights than a command.
func (p *Provider) createFolders(ctx context.Context, id string, plan *plan) error {
	user, root := plan.account, plan.spec.Root
	// The state's outer folders belong to another user. Without capabilities, not even root can change their modes.
	otherUser := 1
	if user.uid == otherUser {
		otherUser++
	}
	err := p.put(ctx, id, stateFolder, folderItem("", 0o111, otherUser, otherUser), folderItem(privateFolder, 0o111, otherUser, otherUser),
		folderItem(path.Join(privateFolder, plan.secret), 0o700, user.uid, user.gid))
	if err != nil {
		return err
	}
	ssh := wire.SSHConfig(guestPath)
	items := []item{{tar.Header{Name: wire.SSHConfigFile[1:], Mode: 0o644, Size: int64(len(ssh))}, strings.NewReader(ssh)}}
	if plan.links() {
		items = append(items, linkItem(provider.DefaultRoot, root))
	}
	if user.home != "" && !tree.Within(user.home, root) {
		items = append(items, folderItem(user.home, 0o755, user.uid, user.gid))
	}
	if plan.usual != "" {
		items = append(items, linkItem(plan.usual, root))
	}
	if user.uid != 0 && plan.spec.Bind == "" {
		items = append(items, folderItem(root, 0o755, user.uid, user.gid))
	}
	return p.put(ctx, id, "/", items...)
}

const (
	relayPIDs = 16 // the most that a relay and the engine's helper that starts it need
	// memoryStep keeps the default the same when the engine's total moves a little between boots.
	memoryStep = 256 << 20
)

// limitsFor fills in the defaults: half of the engine's memory with no swap, and all of its processors. Where the
// engine cannot enforce a limit, a default is left out, and a limit that was asked for is an error.
func limitsFor(asked provider.Resources, engine *system.Info) (limits container.Resources, err error) {
	var lacking []string
	if engine.MemoryLimit {
		limits.Memory = cmp.Or(asked.Memory, max(engine.MemTotal/2/memoryStep, 1)*memoryStep)
		limits.MemorySwap = limits.Memory
	} else if asked.Memory > 0 {
		lacking = append(lacking, "resources.memory")
	}
	// On cgroups version 2, Podman has quotas but reports none. An engine that really lacks them warns: see
	// [checkWarnings].
	if engine.CPUCfsQuota || asked.CPUs > 0 && engine.CgroupVersion == "2" {
		all := float64(engine.NCPU)
		limits.CPUPeriod, limits.CPUQuota = provider.CPUPeriod, provider.CPUQuota(min(cmp.Or(asked.CPUs, all), all))
	} else if asked.CPUs > 0 {
		lacking = append(lacking, "resources.cpus")
	}
	if engine.PidsLimit {
		limits.PidsLimit = new(cmp.Or(asked.PIDs, provider.DefaultPIDs(engine.NCPU)))
	} else if asked.PIDs > 0 {
		lacking = append(lacking, "resources.pids")
	}
	if len(lacking) > 0 {
		return limits, errs.Unavailable.Errorf("the Docker engine cannot enforce %s; give it the cgroup controllers, or remove the setting "+
			"(a team server always limits memory and processes)", strings.Join(lacking, " or "))
	}
	return limits, nil
}

// checkWarnings catches an engine that took a limit on processors, and dropped it.
func checkWarnings(warnings []string) error {
	for _, warning := range warnings {
		if strings.Contains(warning, "CPU") && strings.Contains(warning, "discarded") {
			return errs.Unavailable.Errorf("the Docker engine cannot enforce resources.cpus (%s); give it the cgroup controllers, or remove the setting", warning)
		}
	}
	return nil
}

// updateLimits brings a container's limits, running or not, to those asked for.
func (p *Provider) updateLimits(ctx context.Context, c container.InspectResponse, asked provider.Resources, engine *system.Info) error {
	want, err := limitsFor(asked, engine)
	if err != nil {
		return err
	}
	has := c.HostConfig.Resources
	samePIDs := want.PidsLimit == nil || has.PidsLimit != nil && *has.PidsLimit == *want.PidsLimit
	if has.Memory == want.Memory && has.CPUQuota == want.CPUQuota && samePIDs {
		return nil
	}
	updated, err := p.api.ContainerUpdate(ctx, c.ID, container.UpdateConfig{Resources: want})
	if err = p.failed("change the container's limits", err); err != nil {
		return errs.Unavailable.Errorf("%w; stop the sandbox if it uses more than the new limit, or else change resources back or remove the sandbox", err)
	}
	return checkWarnings(updated.Warnings)
}

// pidLimitError gives an error if a container has no PIDs left for a relay, which then dies in one of many ways.
func (p *Provider) pidLimitError(ctx context.Context, id string) error {
	answer, err := p.api.ContainerStatsOneShot(ctx, id)
	if err != nil {
		return nil //nolint:nilerr // No cause is known.
	}
	defer answer.Body.Close()
	var stats container.StatsResponse
	_ = json.NewDecoder(answer.Body).Decode(&stats) // A failure leaves the limit at zero.
	if pids := stats.PidsStats; pids.Limit > 0 && pids.Current+relayPIDs > pids.Limit {
		return errs.LimitExceeded.Errorf("the sandbox is at its PID limit of %d, so no other server or command can connect to it; "+
			"raise resources.pids, or end its processes with `sandbox-mcp stop`", pids.Limit)
	}
	return nil
}
