package docker

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"time"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/docker/docker/api/types/image"
	"github.com/docker/docker/api/types/registry"
	"github.com/docker/docker/client"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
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
			ErrorDetail       struct{ Message string } // takes the place of Error
			ProgressDetail    amount
		}
		if err := decoder.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		before, now := layers[event.ID], event.ProgressDetail
		switch {
		case event.ErrorDetail.Message != "" || event.Error != "":
			return errors.New(cmp.Or(event.ErrorDetail.Message, event.Error))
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

const (
	credentialHelperTimeout = time.Minute // a keychain may ask its owner first
	tokenUser               = "<token>"   // a helper's way to say that the secret is an identity token
)

// hub returns the registry of an image that names none, and the name that its login is kept under.
func hub() (domain, server string) {
	name, _ := reference.ParseNormalizedNamed("image") // It is valid.
	domain = reference.Domain(name)
	return domain, "https://index." + domain + "/v1/"
}

type storedLogin struct {
	Auth          string `json:"auth"`
	Username      string `json:"username"`
	Password      string `json:"password"`
	IdentityToken string `json:"identitytoken"`
	RegistryToken string `json:"registrytoken"`
}

// login finds the user's credentials for one registry. They are empty if there are none.
func login(ctx context.Context, domain string, getenv func(string) string) (registry.AuthConfig, error) {
	config, err := readConfig(getenv)
	if err != nil {
		return registry.AuthConfig{}, err
	}
	server := domain
	if hubDomain, hubServer := hub(); domain == hubDomain {
		server = hubServer
	}
	helper, named := config.CredHelpers[server]
	if !named {
		helper = config.CredsStore
	}
	if helper != "" {
		return askCredentialHelper(ctx, helper, server)
	}
	for _, name := range append([]string{server}, slices.Sorted(maps.Keys(config.Auths))...) {
		if stored, ok := config.Auths[name]; ok && hostOf(name) == hostOf(server) {
			return stored.decode(server)
		}
	}
	return registry.AuthConfig{}, nil
}

func hostOf(server string) string {
	host, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(server, "https://"), "http://"), "/")
	return host
}

func (s storedLogin) decode(server string) (registry.AuthConfig, error) {
	if s.Auth != "" {
		pair, err := base64.StdEncoding.DecodeString(s.Auth)
		if err != nil {
			return registry.AuthConfig{}, fmt.Errorf("the entry for %s in config.json is not base64", server)
		}
		s.Username, s.Password, _ = strings.Cut(string(pair), ":")
	}
	return registry.AuthConfig{
		ServerAddress: server, Username: s.Username, Password: s.Password, IdentityToken: s.IdentityToken, RegistryToken: s.RegistryToken,
	}, nil
}

func askCredentialHelper(ctx context.Context, helper, server string) (registry.AuthConfig, error) {
	ctx, cancel := context.WithTimeout(ctx, credentialHelperTimeout)
	defer cancel()
	program := "docker-credential-" + helper
	command := exec.CommandContext(ctx, program, "get")
	command.Stdin, command.WaitDelay = strings.NewReader(server), time.Second
	output, err := command.Output()
	if err != nil && bytes.Contains(output, []byte("credentials not found")) {
		return registry.AuthConfig{}, nil
	} else if err != nil {
		// A helper reports a failure on its standard output, but so it does a secret.
		if bytes.ContainsRune(output, '{') {
			output = nil
		}
		return registry.AuthConfig{}, fmt.Errorf("%s: %w %s", program, err, text.Head(strings.TrimSpace(string(output)), maxErrorText))
	}
	var answer struct{ Username, Secret string }
	if json.Unmarshal(output, &answer) != nil {
		return registry.AuthConfig{}, fmt.Errorf("%s did not answer in JSON", program)
	}
	if answer.Username == tokenUser {
		return registry.AuthConfig{ServerAddress: server, IdentityToken: answer.Secret}, nil
	}
	return registry.AuthConfig{ServerAddress: server, Username: answer.Username, Password: answer.Secret}, nil
}
