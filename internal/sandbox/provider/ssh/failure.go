package ssh

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/hostcmd"
	"sandbox-mcp/internal/support/text"
)

// exitSSH is the status with which ssh reports a failure of its own.
const exitSSH = 255

func isFailureOfSSH(err error) bool {
	exit, ok := errors.AsType[*hostcmd.ExitError](err)
	return ok && exit.Code == exitSSH
}

// failed names the machine in an error, and adds a remedy.
func (p *Provider) failed(ctx context.Context, err error) error {
	if err == nil || errors.Is(err, provider.ErrStopped) {
		return err
	}
	address := p.options.Address
	if class := errs.ClassOf(err); class != errs.Unavailable && class != errs.Internal {
		return fmt.Errorf("on %s: %w", address, err)
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	// The shared connection may be dead, or of no more use. It ends with its last session, and the next call gets a new one.
	p.control(context.WithoutCancel(ctx), p.ownConnection(), "stop")

	trial := "`ssh " + text.Quote(p.destination) + " true`"
	switch said := err.Error(); {
	case errors.Is(err, context.DeadlineExceeded):
		err = errors.New("it did not answer in time")
	case !isFailureOfSSH(err):
		return errs.Unavailable.Errorf("cannot use %s: %w", address, err)
	case strings.Contains(said, "REMOTE HOST IDENTIFICATION HAS CHANGED"):
		return errs.Unavailable.Errorf("%s has another host key than the one in your known hosts, so it may be another machine; %s says more", address, trial)
	case strings.Contains(said, "Host key verification failed"):
		return errs.Unavailable.Errorf("ssh does not trust the host key of %s: %w; run %s, and accept the key if it is right", address, err, trial)
	case strings.Contains(said, "Permission denied ("), strings.Contains(said, "Too many authentication failures"):
		return errs.Unavailable.Errorf("%s refused the login: %w; %s must work without a question, so add your key with ssh-add, "+
			"and see that sandbox-mcp gets SSH_AUTH_SOCK", address, err, trial)
	}
	return errs.Unavailable.Errorf("ssh cannot reach %s: %w; check that %s works, or go on from the newest checkpoint with another provider", address, err, trial)
}
