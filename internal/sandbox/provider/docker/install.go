package docker

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path"
	"strings"
	"time"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	"github.com/docker/docker/api/types/system"
	"github.com/docker/docker/api/types/volume"
	"github.com/docker/docker/client"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/guestbin"
	"sandbox-mcp/internal/support/poll"
)

const (
	// The guest's folder is right below the root. A command cannot rename a mount, but could rename a folder above it.
	guestFolder = "/.sandbox-mcp"
	guestName   = "sandbox-mcp"
	guestPath   = guestFolder + "/" + guestName

	// The receipt is a file with the name of the one that guestPath links to. Engines differ in what they report of a
	// link, so the link itself cannot be asked.
	receiptName = "installed"
	maxReceipt  = 255

	// The guest cannot be read, which makes the kernel hide its process from commands from its first instruction on.
	guestMode = 0o111
	// gVisor runs only what can be read, so its guests have volumes of their own.
	readableMode   = 0o555
	readableSuffix = "-readable"

	installTimeout = 20 * time.Second // after this, another process's copy counts as abandoned
	keepUnused     = time.Hour        // so that two versions at work on one engine do not remove each other's guest
	// keepOthers is added for another store's guest. That holds only the program, and would stay for ever if its store is lost.
	keepOthers = 7 * 24 * time.Hour
)

// guestMount is a volume that all containers made by one build for one store share, so its guest is sent once. Stores do
// not share one, because an upgrade replaces the guest in it.
func guestMount(name string, readOnly bool) mount.Mount {
	return mount.Mount{
		Type: mount.TypeVolume, Source: name, Target: guestFolder, ReadOnly: readOnly,
		VolumeOptions: &mount.VolumeOptions{NoCopy: true, Labels: map[string]string{labelGuest: "true"}},
	}
}

func (p *Provider) guestVolume(guest guestbin.Binary, engine *system.Info, store string) string {
	name, runtime := strings.TrimSuffix(namePrefix+"guest-"+guest.ID+"."+store, "."), cmp.Or(p.options.Runtime, engine.DefaultRuntime)
	if known := engine.Runtimes[runtime]; strings.Contains(runtime+known.Path+known.Type, "runsc") {
		return name + readableSuffix
	}
	return name
}

// storeOfGuestVolume returns "" for a volume of an earlier version, which names no store.
func storeOfGuestVolume(name string) string {
	_, store, _ := strings.Cut(strings.TrimSuffix(name, readableSuffix), ".")
	return store
}

// createHelperContainer makes a container that never starts. Through it, the API can read an image's files or write
// into a volume.
func (p *Provider) createHelperContainer(ctx context.Context, owner, name, image string, mounts ...mount.Mount) (id string, remove func(), err error) {
	detached, cancel := detach(ctx)
	defer cancel()
	made, err := p.api.ContainerCreate(detached,
		&container.Config{Image: image, Entrypoint: []string{guestPath}, User: "0", WorkingDir: "/", Labels: map[string]string{labelHelperContainer: owner}},
		&container.HostConfig{NetworkMode: "none", Mounts: mounts}, nil, nil, name)
	return made.ID, func() {
		ctx, cancel := detach(ctx)
		defer cancel()
		_ = p.removeContainer(ctx, made.ID) // If this fails, a later prune does it.
	}, err
}

// installed returns the name of the file that a container's guest links to, or "", and whether that file is this build
// and complete. An engine does not sync what it is sent, so a power cut can truncate it.
func (p *Provider) installed(ctx context.Context, id string, guest guestbin.Binary) (name string, whole bool, _ error) {
	_, receipt, err := p.get(ctx, id, path.Join(guestFolder, receiptName), maxReceipt)
	name = strings.Trim(string(receipt), "\x00")
	if err == nil && strings.HasPrefix(name, guest.ID) {
		var file container.PathStat
		file, err = p.api.ContainerStatPath(ctx, id, path.Join(guestFolder, name))
		whole = file.Size == guest.Size
	}
	if cerrdefs.IsNotFound(err) {
		return "", false, nil
	}
	return name, whole, p.failed("look for the guest", err)
}

// install makes this build the guest that a container starts, even if an older build made the container. The helper
// container's name serves as a lock among all who use the engine. The lock only saves work: two copies at once are
// safe.
func (p *Provider) install(ctx context.Context, c container.InspectResponse, spec provider.Spec, guest guestbin.Binary) error {
	var volume string
	for _, m := range c.Mounts {
		if m.Destination == guestFolder {
			volume = m.Name
		}
	}
	lock := volume + "-aide"
	for deadline := time.Now().Add(installTimeout); ; {
		if _, whole, err := p.installed(ctx, c.ID, guest); err != nil || whole {
			return err
		}
		helperContainer, remove, err := p.createHelperContainer(ctx, spec.ID, lock, c.Image, guestMount(volume, false))
		if err == nil {
			defer remove()
			spec.Report("copying the guest to the Docker engine", 0, 0)
			return p.send(ctx, helperContainer, volume, guest)
		}
		if !nameTaken(err) {
			return p.failed("make a container to copy the guest through", err)
		}
		if err := p.awaitHelperContainer(ctx, lock, deadline); err != nil {
			return err
		}
		deadline = time.Now().Add(installTimeout)
	}
}

// nameTaken also knows Podman's answer, which has no status of its own.
func nameTaken(err error) bool {
	return cerrdefs.IsConflict(err) || strings.Contains(err.Error(), "already in use")
}

// awaitHelperContainer waits for another process's helper container to go, and removes it at the deadline.
func (p *Provider) awaitHelperContainer(ctx context.Context, name string, deadline time.Time) error {
	for time.Now().Before(deadline) {
		if err := poll.Sleep(ctx, pollInterval); err != nil {
			return err
		}
		if _, err := p.api.ContainerInspect(ctx, name); cerrdefs.IsNotFound(err) {
			return nil
		}
	}
	return p.removeContainer(ctx, name)
}

// send copies the guest into its volume. It writes the link after the file, so that no container starts half a guest.
// The API cannot delete a file, so the old guest is overwritten with an empty one.
func (p *Provider) send(ctx context.Context, helperContainer, volume string, guest guestbin.Binary) error {
	old, whole, err := p.installed(ctx, helperContainer, guest)
	if err != nil || whole {
		return err
	}
	file, err := os.Open(guest.Path)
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
	if err := p.put(ctx, helperContainer, guestFolder, items...); err != nil {
		return p.failed("take the guest", err)
	}
	p.prune(ctx, storeOfGuestVolume(volume), time.Now().Add(-keepUnused))
	return nil
}

// prune removes the helper containers that killed processes left, and the guest volumes that no container uses; the
// engine refuses to remove the others. A failure only leaves garbage for the next time.
func (p *Provider) prune(ctx context.Context, store string, before time.Time) {
	helperContainers, _ := p.api.ContainerList(ctx, container.ListOptions{All: true, Filters: labelled(labelHelperContainer)})
	for _, helperContainer := range helperContainers {
		if helperContainer.State == container.StateCreated && helperContainer.Created < before.Unix() {
			_ = p.removeContainer(ctx, helperContainer.ID)
		}
	}
	guests, _ := p.api.VolumeList(ctx, volume.ListOptions{Filters: labelled(labelGuest)})
	for _, v := range guests.Volumes {
		limit := before
		if storeOfGuestVolume(v.Name) != store {
			limit = before.Add(-keepOthers)
		}
		if made, err := time.Parse(time.RFC3339, v.CreatedAt); err == nil && made.Before(limit) {
			_ = p.api.VolumeRemove(ctx, v.Name, false)
		}
	}
}

// An item is something to put in a container.
type item struct {
	tar.Header
	content io.Reader
}

func folderItem(name string, mode int64, uid, gid int) item {
	return item{Header: tar.Header{Typeflag: tar.TypeDir, Name: strings.TrimPrefix(name, "/") + "/", Mode: mode, Uid: uid, Gid: gid}}
}

func linkItem(name, target string) item {
	return item{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: strings.TrimPrefix(name, "/"), Linkname: target, Mode: 0o777}}
}

func archive(items []item) (io.Reader, error) {
	const block = 512
	var parts []io.Reader
	for _, it := range items {
		var header bytes.Buffer
		it.ModTime = time.Now()
		if err := tar.NewWriter(&header).WriteHeader(&it.Header); err != nil {
			return nil, err
		}
		parts = append(parts, &header)
		if it.content != nil {
			parts = append(parts, io.LimitReader(it.content, it.Size), bytes.NewReader(make([]byte, -it.Size&(block-1))))
		}
	}
	return io.MultiReader(append(parts, bytes.NewReader(make([]byte, 2*block)))...), nil
}

// put unpacks items in a folder of a container, in order, with the owners that they name. The client's
// own call cannot say copyUIDGID=false, without which Podman gives everything to the container's user.
func (p *Provider) put(ctx context.Context, id, folder string, items ...item) error {
	body, err := archive(items)
	if err != nil {
		return err
	}
	address, err := client.ParseHostURL(p.api.DaemonHost())
	if err != nil {
		return err
	}
	if address.Scheme == "unix" {
		address.Host = client.DummyHost
	}
	address.Scheme = "http"
	if p.endpoint.tls != nil {
		address.Scheme = "https"
	}
	address.Path = path.Join("/", address.Path, "v"+p.api.ClientVersion(), "containers", id, "archive")
	address.RawQuery = url.Values{"path": {folder}, "copyUIDGID": {"false"}}.Encode()
	request, err := http.NewRequestWithContext(ctx, http.MethodPut, address.String(), body)
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/x-tar")
	response, err := p.api.HTTPClient().Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	message, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorText))
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", response.Status, bytes.TrimSpace(message))
	}
	return nil
}

// get returns the header of a path in a container, and up to limit bytes of its content.
func (p *Provider) get(ctx context.Context, id, name string, limit int64) (*tar.Header, []byte, error) {
	body, _, err := p.api.CopyFromContainer(ctx, id, name)
	if err != nil {
		return nil, nil, err
	}
	defer body.Close()
	files := tar.NewReader(body)
	header, err := files.Next()
	if err != nil {
		return nil, nil, err
	}
	content, err := io.ReadAll(io.LimitReader(files, limit))
	return header, content, err
}
