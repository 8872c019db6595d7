package command

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider/guestbin"
	"sandbox-mcp/internal/support/atomicfile"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/hostcmd"
	"sandbox-mcp/internal/support/text"
)

// The placeholders.
const (
	placeName        = "{name}"
	placeLabels      = "{labels}"
	placeLabelFile   = "{label_file}"
	placeSettings    = "{settings}"
	placeImage       = "{image}"
	placeMemory      = "{memory}"
	placeCPUs        = "{cpus}"
	placeAddress     = "{address}"
	placeGuestFolder = "{guest_folder}"
)

const (
	verbTimeout   = 2 * time.Minute
	createTimeout = 30 * time.Minute // it may pull an image
	maxOutput     = 64 << 20
)

var errTimeout = errors.New("it took too long")

// check refuses verbs that cannot work.
func check(settings config.Command, address string) error {
	verbs := settings.Verbs()
	for _, name := range slices.Sorted(maps.Keys(verbs)) {
		line := strings.Join(verbs[name], " ")
		switch {
		case line == "":
			return errs.InvalidArgument.Errorf("the command provider needs command.%s; the manual's page on remote machines has examples", name)
		case name != "list" && !strings.Contains(line, placeName):
			return errs.InvalidArgument.Errorf("command.%s must have %s in an argument, to tell the environments apart", name, placeName)
		case name == "create" && !strings.Contains(line, placeLabels) && !strings.Contains(line, placeLabelFile):
			return errs.InvalidArgument.Errorf("command.create must keep %s, or the label in %s, with the environment, for command.list to print", placeLabels, placeLabelFile)
		}
	}
	switch {
	case !settings.Uses(placeSettings):
		return errs.InvalidArgument.Errorf("command.create or command.start must run `sandbox-mcp guest start %s FOLDER` in the environment", placeSettings)
	case address != "" && !settings.Uses(placeAddress):
		return errs.InvalidArgument.Errorf("the pool has an address, but no verb under command has %s", placeAddress)
	case address != "" && !isWord(address):
		return errs.InvalidArgument.Errorf("the pool's address may have only letters, digits and the characters _-+=.,/:@%%, and no dash first")
	}
	return nil
}

// isWord reports whether text is safe as an argument, and in a shell line. An untrusted file may choose the image.
func isWord(s string) bool { return text.Quote(s) == s && s[0] != '-' }

// command returns a verb with its placeholders filled in. An argument whose placeholder has no value is left out.
func (p *Provider) command(ctx context.Context, verb string, values map[string]string) *exec.Cmd {
	all := map[string]string{placeAddress: p.address, placeGuestFolder: p.guestFolder()}
	maps.Copy(all, values)
	var pairs, unset []string
	for placeholder, value := range all {
		pairs = append(pairs, placeholder, value)
		if value == "" {
			unset = append(unset, placeholder)
		}
	}
	configured, replacer := p.settings.Verbs()[verb], strings.NewReplacer(pairs...)
	var argv []string
	for i, argument := range configured {
		// An argument with spaces is a shell line, of which the rest is needed.
		optional := i > 0 && !strings.ContainsAny(argument, " \n")
		if !optional || !slices.ContainsFunc(unset, func(placeholder string) bool { return strings.Contains(argument, placeholder) }) {
			argv = append(argv, replacer.Replace(argument))
		}
	}
	cmd := hostcmd.New(ctx, syscall.SIGTERM, argv)
	cmd.Dir = "/" // Any process may run the verb, from any project.
	return cmd
}

// run runs a verb to its end, and returns its output.
func (p *Provider) run(ctx context.Context, verb string, values map[string]string) (string, error) {
	timeout := verbTimeout
	if verb == "create" {
		timeout = createTimeout
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, errTimeout)
	defer cancel()
	cmd, stdout, stderr := p.command(ctx, verb, values), &text.HeadWriter{Limit: maxOutput}, &text.HeadWriter{Limit: maxOutput}
	cmd.Stdout, cmd.Stderr = stdout, stderr
	switch err := cmd.Run(); {
	case ctx.Err() != nil:
		return "", failed(verb, context.Cause(ctx))
	case err != nil && !errors.Is(err, exec.ErrWaitDelay): // What it started may keep its output open.
		return "", failed(verb, hostcmd.NewExitError(err, stderr.String()))
	case stdout.Cut:
		return "", failed(verb, errors.New("it printed over "+text.Size(maxOutput)))
	}
	return stdout.String(), nil
}

func failed(verb string, err error) error {
	return errs.Unavailable.Errorf("command.%s failed: %w; mend that, or correct the verb in the configuration", verb, err)
}

func (p *Provider) arch() string { return cmp.Or(p.settings.Arch, runtime.GOARCH) }

func (p *Provider) findGuest() (guestbin.Binary, error) {
	return guestbin.Find(p.host.Binary, p.arch())
}

// guestFolder holds only the guest. Its path is the same for every build, so an environment that mounts it gets the
// present one at each start.
func (p *Provider) guestFolder() string { return filepath.Join(p.host.StateDir, "command", p.arch()) }

// placeGuest brings the guest in guestFolder up to date.
func (p *Provider) placeGuest() error {
	if !p.settings.Uses(placeGuestFolder) {
		return nil
	}
	wanted, err := p.findGuest()
	if err != nil {
		return err
	}
	path := filepath.Join(p.guestFolder(), "sandbox-mcp")
	if placed, err := guestbin.Find(path, p.arch()); err == nil && placed.ID == wanted.ID {
		return nil
	}
	program, err := os.ReadFile(wanted.Path)
	if err != nil {
		return err
	}
	return atomicfile.Replace(path, program, 0o755)
}
