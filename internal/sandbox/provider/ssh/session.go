package ssh

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"sandbox-mcp/internal/sandbox/provider/guestbin"
	"sandbox-mcp/internal/sandbox/provider/remote"
	"sandbox-mcp/internal/support/hostcmd"
)

const (
	// loginTimeout covers the handshake and the login shell's start-up files.
	loginTimeout = time.Minute
	// controlTimeout bounds a question to a shared connection's process on this machine.
	controlTimeout = 2 * time.Second

	// bootstrap is all that the login shell sees, and means the same in sh, csh and fish. It names the machine, and
	// runs the first line of its input. The shell's read takes no more than that line.
	bootstrap = `exec sh -c 'echo; echo ` + remote.Mark + `$(uname -sm); read -r script && eval "$script"'`
)

// fixedOptions come before the user's settings, and so win over them.
var fixedOptions = []string{
	"-T", "-a", "-x", "-k", "-e", "none", // no terminal, agent, display, Kerberos ticket or escape character
	"-o", "BatchMode=yes", "-o", "ClearAllForwardings=yes", "-o", "RemoteCommand=none", "-o", "PermitLocalCommand=no",
	"-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=10", "-o", "ServerAliveCountMax=3",
	"-o", "LogLevel=ERROR", // the cause of a failure, without the server's banner
}

// socketFolder is where ssh runs. The shared connection's socket has a relative path, since the full one may be too
// long for a socket.
func (p *Provider) socketFolder() string { return filepath.Join(p.options.StateDir, "ssh") }

// ownConnection returns the options that share a connection for a minute after its last session. Two names with one
// HostName can be two machines behind different proxies, so %C is not enough.
func (p *Provider) ownConnection() []string {
	name := sha256.Sum256([]byte(p.destination))
	return []string{"-o", "ControlMaster=auto", "-o", "ControlPersist=60", "-o", fmt.Sprintf("ControlPath=%x-%%C", name[:8])}
}

// command returns ssh with some options, and a command for the other machine if any.
func (p *Provider) command(ctx context.Context, options []string, line ...string) *exec.Cmd {
	cmd := hostcmd.New(ctx, syscall.SIGTERM, slices.Concat([]string{p.options.Program}, options, []string{"--", p.destination}, line))
	// The shared connection's ProxyCommand stays in the process group of the ssh that opened it, and must live on.
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	// BatchMode does not reach the ssh that ProxyJump starts. That one has no terminal, and must not open a window.
	cmd.Dir, cmd.Env = p.socketFolder(), append(os.Environ(), "SSH_ASKPASS_REQUIRE=never")
	return cmd
}

// control sends a command to a shared connection, and reports whether there is one.
func (p *Provider) control(ctx context.Context, options []string, command string) bool {
	ctx, cancel := context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	return p.command(ctx, append(options, "-O", command)).Run() == nil
}

// A session is a shell on the other machine.
type session struct {
	*remote.Session
	stream *hostcmd.Stream
	guest  guestbin.Binary // for that machine
}

// login returns a session whose shell waits for one line. Early may write that line before the shell has
// answered, which saves a round trip.
func (p *Provider) login(ctx context.Context, early func(*session)) (*session, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, loginTimeout, errNoShell)
	defer cancel()
	if err := errors.Join(ctx.Err(), os.MkdirAll(p.socketFolder(), 0o700)); err != nil {
		return nil, err
	}
	// A connection that the user has opened comes first, since it may have needed a password or a second factor.
	sharing := p.ownConnection()
	if p.control(ctx, nil, "check") {
		sharing = []string{"-o", "ControlMaster=no"}
	}
	stream, err := hostcmd.Start(func(ctx context.Context) *exec.Cmd {
		return p.command(ctx, slices.Concat(fixedOptions, sharing), bootstrap)
	})
	if err != nil {
		return nil, fmt.Errorf("%w; install OpenSSH's client here", err)
	}
	s := &session{Session: remote.NewSession(stream), stream: stream}
	stop := context.AfterFunc(ctx, s.stream.Abort)
	early(s)
	machine, err := s.NextLine()
	switch system, arch, _ := strings.Cut(machine, " "); {
	case !stop():
		err = context.Cause(ctx)
	case err != nil && !isFailureOfSSH(err):
		err = fmt.Errorf("%w: %w", err, errNoShell)
	case err != nil:
	case system != "Linux":
		err = fmt.Errorf("it runs %.40q, and sandboxes need Linux", system)
	case arch == "" || strings.Trim(arch, "abcdefghijklmnopqrstuvwxyz0123456789_") != "":
		err = fmt.Errorf("it calls its architecture %.40q", arch)
	default:
		s.guest, err = guestbin.Find(p.options.Binary, arch)
	}
	if err != nil {
		s.stream.Abort()
		return nil, err
	}
	return s, nil
}

var errNoShell = errors.New("no shell answered; check that `ssh HOST true` ends at once, and that the account may run commands")

// ask has the guest on the other machine carry out a request.
func (p *Provider) ask(ctx context.Context, r remote.Request) (*session, remote.Answer, error) {
	begin := func(s *session, guest guestbin.Binary) {
		// If the shell has ended, its last words explain more than the failure to write.
		_, _ = io.WriteString(s, p.script(guest, serveScript))
		s.Begin(r)
	}
	// If the machine needs another guest by now, this one is missing there, and the request is made again.
	known := p.guest.Load()
	s, err := p.login(ctx, func(s *session) {
		if known != nil {
			begin(s, *known)
		}
	})
	if err != nil {
		return nil, remote.Answer{}, err
	}
	p.guest.Store(new(s.guest))
	stop := context.AfterFunc(ctx, s.stream.Abort)
	if known == nil {
		begin(s, s.guest)
	}
	reply, err := s.Finish(r)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		s.stream.Abort()
		return nil, reply, err
	}
	return s, reply, nil
}
