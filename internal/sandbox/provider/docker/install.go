package docker

import (
	"archive/tar"
	"cmp"
	"context"
	"crypto/rand"
	"path"
	"strings"
	"time"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"
	"github.com/docker/docker/api/types/mount"
	"github.com/docker/docker/api/types/system"
	"github.com/docker/docker/api/types/volume"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/guestbin"
)

const (
	// A mount cannot be renamed, but a folder above it could, so this one has none.
	guestFolder = "/.sandbox-mcp"
	guestName   = "sandbox-mcp"
	guestPath   = guestFolder + "/" + guestName

	// A receipt names the file that guestPath links to. Engines disagree on what they report of a link.
	receiptName = "installed"
	maxReceipt  = 255

	// The kernel hides a process whose executable cannot be read, from its first instruction on.
	guestMode = 0o111
	// gVisor runs only what can be read, so its guests have volumes of their own.
	readableMode   = 0o555
	readableSuffix = "-readable"

	installPatience = 20 * time.Second // for another process's copy, before its aide counts as abandoned
	keepUnused      = time.Hour        // so that two versions at work on one engine do not evict each other
)

// guestMount is a volume that all containers made by one build share, so its guest is sent once.
func guestMount(name string, readOnly bool) mount.Mount {
	return mount.Mount{
		Type: mount.TypeVolume, Source: name, Target: guestFolder, ReadOnly: readOnly,
		VolumeOptions: &mount.VolumeOptions{NoCopy: true, Labels: map[string]string{labelGuest: "true"}},
	}
}

func (p *Provider) guestVolume(guest guestbin.Binary, engine *system.Info) string {
	name, runtime := namePrefix+"guest-"+guest.ID, cmp.Or(p.options.Runtime, engine.DefaultRuntime)
	if known := engine.Runtimes[runtime]; strings.Contains(runtime+known.Path+known.Type, "runsc") {
		return name + readableSuffix
	}
	return name
}

// createAide makes a container that never starts. It is a way to an image's files, or into a volume.
func (p *Provider) createAide(ctx context.Context, owner, name, image string, mounts ...mount.Mount) (id string, remove func(), err error) {
	whole, cancel := detach(ctx)
	defer cancel()
	made, err := p.api.ContainerCreate(whole,
		&container.Config{Image: image, Entrypoint: []string{guestPath}, User: "0", WorkingDir: "/", Labels: map[string]string{labelAide: owner}},
		&container.HostConfig{NetworkMode: "none", Mounts: mounts}, nil, nil, name)
	return made.ID, func() {
		ctx, cancel := detach(ctx)
		defer cancel()
		_ = p.removeContainer(ctx, made.ID) // If this fails, a later prune does it.
	}, err
}

// installed returns the name of the file that a container's guest links to, or "", and whether that is
// all of this guest: an engine does not sync what it is sent, so a power cut can leave a part.
func (p *Provider) installed(ctx context.Context, id string, guest guestbin.Binary) (name string, whole bool, _ error) {
	_, receipt, err := p.get(ctx, id, path.Join(guestFolder, receiptName), maxReceipt)
	if name = strings.Trim(string(receipt), "\x00"); err == nil && strings.HasPrefix(name, guest.ID) {
		var file container.PathStat
		file, err = p.api.ContainerStatPath(ctx, id, path.Join(guestFolder, name))
		whole = file.Size == guest.Size
	}
	if cerrdefs.IsNotFound(err) {
		return "", false, nil
	}
	return name, whole, p.failed("look for the guest", err)
}

// install makes this build the guest that a container starts, also where an older build made the container.
// The aide's name is a lock among all who use the engine. It only saves work: two copies at once are safe.
func (p *Provider) install(ctx context.Context, c container.InspectResponse, spec provider.Spec, guest guestbin.Binary) error {
	var volume string
	for _, m := range c.Mounts {
		if m.Destination == guestFolder {
			volume = m.Name
		}
	}
	lock := volume + "-aide"
	for deadline := time.Now().Add(installPatience); ; {
		if _, whole, err := p.installed(ctx, c.ID, guest); err != nil || whole {
			return err
		}
		aide, remove, err := p.createAide(ctx, spec.ID, lock, c.Image, guestMount(volume, false))
		if err == nil {
			defer remove()
			report(spec, "copying the guest to the Docker engine", 0, 0)
			return p.send(ctx, aide, volume, guest)
		}
		if !nameTaken(err) {
			return p.failed("make a container to copy the guest through", err)
		}
		if err := p.awaitAide(ctx, lock, deadline); err != nil {
			return err
		}
		deadline = time.Now().Add(installPatience)
	}
}

// nameTaken also knows Podman's answer, which has no status of its own.
func nameTaken(err error) bool {
	return cerrdefs.IsConflict(err) || strings.Contains(err.Error(), "already in use")
}

func (p *Provider) awaitAide(ctx context.Context, name string, deadline time.Time) error {
	for time.Now().Before(deadline) {
		if err := pause(ctx); err != nil {
			return err
		}
		if _, err := p.api.ContainerInspect(ctx, name); cerrdefs.IsNotFound(err) {
			return nil
		}
	}
	return p.removeContainer(ctx, name)
}

// send writes the link after the file, so no container starts half of one. The API cannot delete, so
// the file that is replaced gives way to an empty one.
func (p *Provider) send(ctx context.Context, aide, volume string, guest guestbin.Binary) error {
	old, whole, err := p.installed(ctx, aide, guest)
	if err != nil || whole {
		return err
	}
	file, err := guest.Open()
	if err != nil {
		return err
	}
	defer file.Close()
	name := guest.ID + "-" + rand.Text()
	receipt := item{tar.Header{Name: receiptName, Mode: 0o444, Size: int64(len(name))}, strings.NewReader(name)}
	items := []item{{tar.Header{Name: name, Mode: guestMode, Size: guest.Size}, file}, linkItem(guestName, name), receipt}
	if strings.HasSuffix(volume, readableSuffix) {
		items[0].Mode = readableMode
	}
	if old != "" {
		items = append(items, item{Header: tar.Header{Name: old}})
	}
	if err := p.put(ctx, aide, guestFolder, items...); err != nil {
		return p.failed("take the guest", err)
	}
	p.prune(ctx, time.Now().Add(-keepUnused))
	return nil
}

// prune removes the aides of processes that were killed, and the guests that no container has: the
// engine refuses to remove a volume in use. What fails here is only garbage left.
func (p *Provider) prune(ctx context.Context, before time.Time, only ...filters.KeyValuePair) {
	aides, _ := p.api.ContainerList(ctx, container.ListOptions{All: true, Filters: labelled(labelAide, only...)})
	for _, aide := range aides {
		if aide.State == container.StateCreated && aide.Created < before.Unix() {
			_ = p.removeContainer(ctx, aide.ID)
		}
	}
	guests, _ := p.api.VolumeList(ctx, volume.ListOptions{Filters: labelled(labelGuest, only...)})
	for _, v := range guests.Volumes {
		if made, err := time.Parse(time.RFC3339, v.CreatedAt); err == nil && made.Before(before) {
			_ = p.api.VolumeRemove(ctx, v.Name, false)
		}
	}
}
