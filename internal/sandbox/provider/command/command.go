// Package command is the provider whose verbs are programs of the user's.
//
// No shell runs them. Each placeholder but the two paths is a word that a shell would leave alone and that cannot
// be an option, so a verb that is a shell line is safe too. The provider keeps no record of its own: all that it knows
// of an environment is in one label. It counts as isolated only if the configuration says so.
package command

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/hostcmd"
	"sandbox-mcp/internal/support/poll"
)

// Kind is the command provider.
var Kind = provider.Kind{
	Name:       config.ProviderCommand,
	Properties: provider.Properties{Unisolated: true, RunsImage: true},
	EngineProperties: func(engine provider.Engine) provider.Properties {
		settings, _ := settingsOf(engine) // Open reports it.
		return provider.Properties{
			Unisolated: !settings.Isolated, RunsImage: settings.Uses(placeImage),
			MinResources: provider.Resources{Memory: provider.MinMemory, PIDs: 64},
		}
	},
	Engine: func(c *config.Config, address string) provider.Engine {
		encoded, _ := json.Marshal(c.Command) // It holds nothing that could fail.
		return provider.Engine{Address: address, Settings: string(encoded)}
	},
	Open: func(engine provider.Engine, host provider.Host) (provider.Provider, error) {
		settings, err := settingsOf(engine)
		if err == nil {
			err = check(settings, engine.Address)
		}
		if err != nil {
			return nil, err
		}
		return &Provider{settings: settings, address: engine.Address, host: host}, nil
	},
}

func settingsOf(engine provider.Engine) (settings config.Command, err error) {
	err = json.Unmarshal([]byte(engine.Settings), &settings)
	return settings, err
}

// A Provider is a [provider.Provider].
type Provider struct {
	provider.Defaults
	settings config.Command
	address  string
	host     provider.Host
}

// AcrossNetwork implements [provider.Provider].
func (p *Provider) AcrossNetwork() bool { return p.settings.Remote }

// Check implements [provider.Provider].
func (p *Provider) Check(ctx context.Context, _ provider.Spec) error {
	for name, verb := range p.settings.Verbs() {
		if _, err := exec.LookPath(verb[0]); err != nil {
			return errs.Unavailable.Errorf("command.%s cannot run: %w; install the program, or correct its name", name, err)
		}
	}
	if _, err := p.findGuest(); err != nil {
		return err
	}
	_, err := p.list(ctx)
	return err
}

// Create implements [provider.Provider].
func (p *Provider) Create(ctx context.Context, spec provider.Spec) error {
	switch {
	case spec.Bind != "" || len(spec.Mounts) > 0:
		return errs.InvalidArgument.Errorf("the command provider cannot show this machine's folders; " +
			"use the strategy copy_on_write, and put mounts in command.create in place of workspace.mounts")
	case spec.Image != "" && !isWord(spec.Image):
		return errs.InvalidArgument.Errorf("%.80q is not the name of an image", spec.Image)
	}
	if _, err := p.find(ctx, spec.ID); err == nil {
		return errs.Conflict.Errorf("the environment %s exists; destroy it first", nameOf(spec.ID))
	} else if !errors.Is(err, errs.NotFound) {
		return err
	}
	if err := p.placeGuest(); err != nil {
		return err
	}

	var secret [32]byte
	_, _ = rand.Read(secret[:]) // It never fails.
	made := label{ID: spec.ID, Labels: spec.Labels, Secret: hex.EncodeToString(secret[:])}
	made.Settings = p.guestSettings(spec, made.Secret).Encode()
	spec.Report("running command.create", 0, 0)
	err := p.runCreate(ctx, p.values(made, spec))
	if err == nil {
		if _, err = p.find(ctx, spec.ID); errors.Is(err, errs.NotFound) {
			err = errs.Unavailable.Errorf("command.list does not show what command.create made; it must print the label %s of each environment, running or not", placeLabels)
		}
	}
	if err != nil {
		_, _ = p.run(context.WithoutCancel(ctx), "destroy", p.values(made, spec)) // It may fail if nothing was made.
	}
	return err
}

// runCreate also offers the label in a file, since it holds a secret and any user can read an argument.
func (p *Provider) runCreate(ctx context.Context, values map[string]string) error {
	file, err := os.CreateTemp("", "sandbox-mcp-label-")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	_, err = fmt.Fprintf(file, "sandbox-mcp=%s\n", values[placeLabels])
	if err = errors.Join(err, file.Close()); err != nil {
		return err
	}
	values[placeLabelFile] = file.Name()
	_, err = p.run(ctx, "create", values)
	return err
}

func (p *Provider) guestSettings(spec provider.Spec, secret string) guest.Settings {
	settings := guest.Settings{
		Name: nameOf(spec.ID), Digest: fmt.Sprintf("%x", sha256.Sum256([]byte(secret))), Linger: spec.Linger,
		PIDs: cmp.Or(spec.Resources.PIDs, provider.DefaultPIDs(0)),
	}
	if p.settings.Isolated {
		settings.Root = spec.Root
	} else {
		settings.Notes = []string{"no isolation is promised, since command.isolated is not set"}
	}
	if spec.Resources.Memory > 0 && !p.settings.Uses(placeMemory) {
		settings.Notes = append(settings.Notes, "resources.memory is not in force, since no verb has "+placeMemory)
	}
	if spec.Resources.CPUs > 0 && !p.settings.Uses(placeCPUs) {
		settings.Notes = append(settings.Notes, "resources.cpus is not in force, since no verb has "+placeCPUs)
	}
	return settings
}

// values returns what the placeholders stand for. The spec may be empty.
func (p *Provider) values(of label, spec provider.Spec) map[string]string {
	values := map[string]string{
		placeName: nameOf(of.ID), placeLabels: of.encode(), placeSettings: of.Settings, placeImage: spec.Image, placeMemory: "", placeCPUs: "",
	}
	if spec.Resources.Memory > 0 {
		values[placeMemory] = strconv.FormatInt(spec.Resources.Memory, 10)
	}
	if spec.Resources.CPUs > 0 {
		values[placeCPUs] = strconv.FormatFloat(spec.Resources.CPUs, 'f', -1, 64)
	}
	return values
}

const (
	// connectAttempts allows for a guest that is leaving as it is found running, and for two hosts that start one at once.
	connectAttempts = 3
	retryDelay      = 200 * time.Millisecond
)

// Connect implements [provider.Provider].
func (p *Provider) Connect(ctx context.Context, spec provider.Spec) (io.ReadWriteCloser, error) {
	var first error // It is the cause of any later ones.
	for range connectAttempts {
		found, err := p.find(ctx, spec.ID)
		if err != nil {
			return nil, err
		}
		if spec.Supersedes(found.Labels) {
			return nil, errs.NotFound.Errorf("%s has the files of an earlier time", nameOf(spec.ID))
		}
		if spec.NoStart && !found.running {
			return nil, provider.ErrStopped
		}
		stream, err := p.enter(ctx, found, spec)
		if err == nil {
			return stream, nil
		}
		first = cmp.Or(first, err)
		if errors.Is(err, errTimeout) || poll.Sleep(ctx, retryDelay) != nil {
			break
		}
	}
	return nil, first
}

// enter starts the environment if need be, and returns a stream once something has come from it.
func (p *Provider) enter(ctx context.Context, found environment, spec provider.Spec) (io.ReadWriteCloser, error) {
	values := p.values(found.label, spec)
	if !found.running {
		if err := p.placeGuest(); err != nil {
			return nil, err
		}
		if _, err := p.run(ctx, "start", values); err != nil {
			return nil, err
		}
	}
	stream, err := hostcmd.Start(func(ctx context.Context) *exec.Cmd { return p.command(ctx, "connect", values) })
	if err != nil {
		return nil, failed("connect", err)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, verbTimeout, errTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, stream.Abort)
	_, _ = io.WriteString(stream, found.Secret) // A dead stream shows in the read, with its cause.
	reader := bufio.NewReader(stream)
	_, err = reader.Peek(1)
	if !stop() {
		err = context.Cause(ctx)
	} else if errors.Is(err, io.EOF) {
		err = errors.New("it ended with no word from the guest")
	}
	if err != nil {
		stream.Abort()
		return nil, failed("connect", err)
	}
	return struct {
		io.Reader
		io.WriteCloser
	}{reader, stream}, nil
}

// Stop implements [provider.Provider].
func (p *Provider) Stop(ctx context.Context, id string) error {
	return p.runUnless(ctx, "stop", id, func(e environment) bool { return !e.running })
}

// Destroy implements [provider.Provider].
func (p *Provider) Destroy(ctx context.Context, id string) error {
	return p.runUnless(ctx, "destroy", id, func(environment) bool { return false })
}

// runUnless runs a verb on an environment, unless that is gone or needs nothing. So no verb has to be repeatable.
func (p *Provider) runUnless(ctx context.Context, verb, id string, done func(environment) bool) error {
	found, err := p.find(ctx, id)
	if errors.Is(err, errs.NotFound) || err == nil && done(found) {
		return nil
	} else if err != nil {
		return err
	}
	_, err = p.run(ctx, verb, p.values(found.label, provider.Spec{}))
	return err
}

// List implements [provider.Provider].
func (p *Provider) List(ctx context.Context) (all []provider.Environment, _ error) {
	listed, err := p.list(ctx)
	for _, e := range listed {
		all = append(all, provider.Environment{ID: e.ID, Labels: e.Labels, Running: e.running})
	}
	return all, err
}

// Close implements [provider.Provider].
func (*Provider) Close() error { return nil }
