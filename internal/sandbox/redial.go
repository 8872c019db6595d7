package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/guest/wire/durable"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

// openSession starts a session on a provider's stream. Across a network, the session replaces a stream that is dropped.
func (es *engines) openSession(ctx context.Context, engine provider.Engine, p provider.Provider, spec provider.Spec, stream io.ReadWriteCloser) (*wire.Session, error) {
	if !es.properties(engine).Remote && !p.AcrossNetwork() {
		return wire.Connect(ctx, stream)
	}
	spec.NoStart, spec.Progress = true, nil
	session, err := wire.ConnectRemote(ctx, stream, func(ctx context.Context) (io.ReadWriteCloser, error) {
		stream, err := p.Connect(ctx, spec)
		if errors.Is(err, provider.ErrStopped) || errors.Is(err, errs.NotFound) {
			err = durable.ErrGone
		}
		return stream, err
	})
	if err != nil {
		return nil, err
	}
	if err := hangUpOnDeath(session, hangUpRequest{engine, es.host, spec, session.LinkID()}); err != nil {
		return nil, errors.Join(err, session.Close())
	}
	return session, nil
}

// ConfirmsCalls reports whether the guest's word that it runs a call arrives, whatever the call then does. It does not
// where a command can kill the relay that holds it, unless the session outlives that.
func (c *Conn) ConfirmsCalls() bool { return c.statePath != "" || c.Session.Remote() }

// A remote guest cannot tell a host that was killed from a connection that was dropped, so it waits for the host to
// come back. To end the commands of a killed host within seconds all the same, a shell waits beside each remote
// session. If its input ends without a line, it runs [HangUp].
const (
	// HangUpCommand is the subcommand that must lead to [HangUp].
	HangUpCommand = "hang-up"

	hangUpVariable = "SANDBOX_MCP_HANG_UP"
	hangUpScript   = `read -r closed || exec "$0" ` + HangUpCommand
	hangUpTimeout  = 30 * time.Second
)

// A hangUpRequest is all that another process needs to end a session.
type hangUpRequest struct {
	Engine provider.Engine
	Host   provider.Host
	Spec   provider.Spec
	Link   durable.ID
}

func hangUpOnDeath(session *wire.Session, request hangUpRequest) (err error) {
	binary := request.Host.Binary
	if binary == "" {
		if binary, err = os.Executable(); err != nil {
			return err
		}
	}
	encoded, _ := json.Marshal(request)                        // It holds nothing that could fail.
	cmd := exec.Command("/bin/sh", "-c", hangUpScript, binary) //nolint:noctx // It has to outlive this process.
	cmd.Env = append(os.Environ(), hangUpVariable+"="+string(encoded))
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true}
	input, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return errs.Unavailable.Errorf("start the process that watches a remote session: %w", err)
	}
	session.OnEnd(func() {
		_, _ = fmt.Fprintln(input) // Somebody may have killed the shell.
		_ = cmd.Wait()
	})
	return nil
}

// HangUp ends the remote session of a process that has died, and returns the exit code. If it fails, the guest gives
// the session up after [durable.MaxOutage].
func HangUp(kinds provider.Kinds) int {
	var request hangUpRequest
	if json.Unmarshal([]byte(os.Getenv(hangUpVariable)), &request) != nil {
		return 2
	}
	ctx, cancel := context.WithTimeout(context.Background(), hangUpTimeout)
	defer cancel()
	p, err := kinds.Get(request.Engine.Provider).Open(request.Engine, request.Host)
	if err != nil {
		return 1
	}
	defer p.Close()
	stream, err := p.Connect(ctx, request.Spec)
	if err != nil || wire.HangUp(ctx, stream, request.Link) != nil {
		return 1
	}
	return 0
}
