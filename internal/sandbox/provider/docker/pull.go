package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/docker/docker/api/types/image"
	"github.com/docker/docker/api/types/registry"
	"github.com/docker/docker/client"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

// An imageInfo is what a container depends on of its image.
type imageInfo struct {
	name    string
	user    string
	env     []string
	volumes map[string]struct{}
}

// image describes the spec's image, after pulling it if the engine lacks it.
func (p *Provider) image(ctx context.Context, spec provider.Spec) (imageInfo, error) {
	parsed, err := reference.ParseAnyReference(spec.Image)
	if err != nil {
		return imageInfo{}, errs.InvalidArgument.Errorf("%q is not the name of an image: %w; set image to one such as debian:bookworm", spec.Image, err)
	}
	found, err := p.api.ImageInspect(ctx, spec.Image)
	if named, ok := parsed.(reference.Named); ok && cerrdefs.IsNotFound(err) {
		if err := p.pull(ctx, spec, reference.Domain(named)); err != nil {
			return imageInfo{}, err
		}
		found, err = p.api.ImageInspect(ctx, spec.Image)
	}
	if err != nil {
		return imageInfo{}, p.failed("find the image "+spec.Image, err)
	}
	info := imageInfo{name: spec.Image}
	if c := found.Config; c != nil {
		info.user, info.env, info.volumes = c.User, c.Env, c.Volumes
	}
	return info, nil
}

func (p *Provider) pull(ctx context.Context, spec provider.Spec, domain string) error {
	step := "pulling " + spec.Image
	spec.Report(step, 0, 0)
	// A public image needs no login, so a broken one matters only if the pull fails.
	credentials, errLogin := login(ctx, domain, p.options.Getenv)
	encoded, err := registry.EncodeAuthConfig(credentials)
	if err != nil {
		return err
	}
	events, err := p.api.ImagePull(ctx, spec.Image, image.PullOptions{RegistryAuth: encoded})
	if err == nil {
		defer events.Close()
		err = followPull(events, func(done, total int64) { spec.Report(step, done, total) })
	}
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return fmt.Errorf("%s: %w", step, ctx.Err())
	case client.IsErrConnectionFailed(err):
		return p.unreachable(err)
	case errLogin != nil:
		err = fmt.Errorf("%w (your login could not be read: %w)", err, errLogin)
	}
	return errs.Unavailable.Errorf("the image %s is not on the Docker engine at %s, and pulling it failed: %w; check its name, or run `docker login %s`",
		spec.Image, p.endpoint.host, engineError{err}, domain)
}

// followPull reports the bytes of all layers together. The total grows as the engine learns their sizes.
func followPull(events io.Reader, progress func(done, total int64)) error {
	type amount struct{ Current, Total int64 }
	var sum amount
	layers := map[string]amount{}
	for decoder := json.NewDecoder(events); ; {
		var event struct {
			ID, Status, Error string
			ProgressDetail    amount
		}
		if err := decoder.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		before, now := layers[event.ID], event.ProgressDetail
		switch {
		case event.Error != "":
			return errors.New(event.Error)
		case event.Status == "Download complete", event.Status == "Extracting", event.Status == "Pull complete":
			// A busy engine sends only the newest of a layer's events.
			size := max(before.Total, now.Total)
			now = amount{size, size}
		case event.Status != "Downloading":
			now = before
		}
		// Other events still show that the pull is alive.
		layers[event.ID], sum = now, amount{sum.Current + now.Current - before.Current, sum.Total + now.Total - before.Total}
		progress(sum.Current, sum.Total)
	}
}
