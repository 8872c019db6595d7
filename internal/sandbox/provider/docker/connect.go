package docker

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"time"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/docker/docker/api/types"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/system"
	"github.com/docker/docker/pkg/stdcopy"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/guestbin"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/support/text"
)

const (
	connectAttempts = 3 // a guest may be leaving just as it is found running
	exitKilled      = 128 + 9
	maxLog          = 8 << 10
)

// Connect implements [provider.Provider].
func (p *Provider) Connect(ctx context.Context, spec provider.Spec) (io.ReadWriteCloser, error) {
	engine, err := p.engine(ctx)
	if err != nil {
		return nil, err
	}
	var failedStart error // The first failure is the cause of any later ones.
	for attempt := 1; ; attempt++ {
		c, err := p.inspect(ctx, spec.ID)
		if err != nil {
			return nil, err
		}
		if spec.NoStart && !c.State.Running {
			return nil, provider.ErrStopped
		}
		if err := p.updateLimits(ctx, c, spec.Resources, engine); err != nil {
			return nil, err
		}
		stream, err := p.enter(ctx, c, spec, engine)
		if err == nil {
			return stream, nil
		}
		if !c.State.Running {
			failedStart = cmp.Or(failedStart, err)
		}
		if attempt == connectAttempts || poll.Sleep(ctx, pollInterval) != nil {
			return nil, cmp.Or(p.whyStopped(ctx, c.ID), failedStart, p.pidLimitError(ctx, c.ID), err)
		}
	}
}

func (p *Provider) inspect(ctx context.Context, id string) (container.InspectResponse, error) {
	c, err := p.api.ContainerInspect(ctx, containerName(id))
	switch {
	case err != nil && !cerrdefs.IsNotFound(err):
		return c, p.failed("describe the container", err)
	case err != nil || c.ContainerJSONBase == nil || c.State == nil || c.Config == nil || c.HostConfig == nil,
		c.State.Dead, c.State.Status == container.StateRemoving:
		return c, errs.NotFound.Errorf("the Docker engine at %s has no container %s", p.endpoint.host, containerName(id))
	}
	return c, nil
}

// enter starts or resumes the container if need be, and opens a stream to its guest.
func (p *Provider) enter(ctx context.Context, c container.InspectResponse, spec provider.Spec, engine *system.Info) (*stream, error) {
	var err error
	if c.State.Paused {
		err = p.failed("resume the container", p.api.ContainerUnpause(ctx, c.ID))
	} else if !c.State.Running {
		err = p.start(ctx, c, spec, engine)
	}
	if err != nil {
		return nil, err
	}
	s, err := p.relay(ctx, c)
	if err != nil || c.State.Running || slices.Contains(c.Config.Cmd, lingerFlag) == spec.Linger {
		return s, err
	}
	// This comes after the relay is connected. Otherwise a guest that no longer lingers could exit before a slow engine
	// has started the relay.
	if err := p.setLinger(ctx, c, spec.Linger); err != nil {
		_ = s.Close()
		return nil, err
	}
	return s, nil
}

func (p *Provider) start(ctx context.Context, c container.InspectResponse, spec provider.Spec, engine *system.Info) error {
	guest, err := guestbin.Find(p.options.Binary, engine.Architecture)
	if err != nil {
		return err
	}
	if err := p.install(ctx, c, spec, guest); err != nil {
		return err
	}
	return p.failed("start the container", p.api.ContainerStart(ctx, c.ID, container.StartOptions{}))
}

// setLinger tells the guest itself, since a container's arguments cannot change.
func (p *Provider) setLinger(ctx context.Context, c container.InspectResponse, linger bool) error {
	stream, err := p.relay(ctx, c)
	if err != nil {
		return err
	}
	_, err = provider.CallOnce(ctx, stream, wire.SetLinger, linger)
	return err
}

// relay has the engine start a process in the container that joins its standard streams to the guest.
func (p *Provider) relay(ctx context.Context, c container.InspectResponse) (*stream, error) {
	process, err := p.api.ContainerExecCreate(ctx, c.ID, container.ExecOptions{
		Cmd: []string{guestPath, "guest", "relay", "--socket", socketName}, Env: []string{wire.SecretVariable + "="},
		AttachStdin: true, AttachStdout: true, AttachStderr: true,
	})
	if err != nil {
		return nil, p.failed("enter the container", err)
	}
	attached, err := p.attach(ctx, process.ID)
	if err != nil {
		return nil, p.failed("enter the container", err)
	}
	s := newStream(attached, func(ctx context.Context) error { return p.whyRelayEnded(ctx, c.ID, process.ID) })
	secret, _ := lookUpEnv(c.Config.Env, wire.SecretVariable)
	_, _ = io.WriteString(s, secret) // A dead stream shows in the first read, with its cause.
	if err := s.awaitGuest(ctx); err != nil {
		_ = s.Close()
		return nil, errs.Unavailable.Errorf("the container's guest did not answer: %w", err)
	}
	return s, nil
}

// attach returns when ctx ends, which the client's call does not do once it has dialled.
func (p *Provider) attach(ctx context.Context, process string) (types.HijackedResponse, error) {
	type result struct {
		attached types.HijackedResponse
		err      error
	}
	results := make(chan result)
	go func() {
		attached, err := p.api.ContainerExecAttach(ctx, process, container.ExecAttachOptions{})
		select {
		case results <- result{attached, err}:
		case <-ctx.Done():
			if err == nil {
				attached.Close()
			}
		}
	}()
	select {
	case r := <-results:
		return r.attached, r.err
	case <-ctx.Done():
		return types.HijackedResponse{}, ctx.Err()
	}
}

// whyRelayEnded says why a relay ended, if the engine knows.
func (p *Provider) whyRelayEnded(ctx context.Context, id, process string) error {
	if err := p.ping(ctx); err != nil {
		return err
	}
	// The engine ends the stream a moment before it records the container's end.
	brief, cancel := context.WithTimeout(ctx, stopRecordTimeout)
	defer cancel()
	stopped, failed := p.api.ContainerWait(brief, id, container.WaitConditionNotRunning)
	select {
	case <-stopped:
	case <-failed: // It may be gone already.
	}
	relay, err := p.api.ContainerExecInspect(ctx, process)
	if cause := p.whyStopped(ctx, id); cause != nil {
		return cause
	}
	if err == nil && relay.ExitCode == exitKilled {
		return errs.Unavailable.Errorf("its relay was killed, by a command or because the container ran out of memory")
	}
	return nil
}

// whyStopped says why a container has stopped, or nil if it has not.
func (p *Provider) whyStopped(ctx context.Context, id string) error {
	c, err := p.api.ContainerInspect(ctx, id)
	switch {
	case cerrdefs.IsNotFound(err):
		return errs.Unavailable.Errorf("the container was removed")
	case err != nil || c.ContainerJSONBase == nil || c.State == nil || c.HostConfig == nil || c.State.Running:
		return nil //nolint:nilerr // No cause is known.
	case c.State.OOMKilled && c.State.ExitCode != 0:
		return errs.Unavailable.Errorf("the container ran out of memory (its limit is %s) and stopped; use less, or raise resources.memory", text.Size(c.HostConfig.Memory))
	case c.State.Status == container.StateCreated || c.State.Error != "":
		return nil
	case c.State.ExitCode == 0 || c.State.ExitCode == exitKilled:
		return errs.Unavailable.Errorf("the container was stopped")
	}
	return errs.Unavailable.Errorf("the container's guest exited with status %d: %q", c.State.ExitCode, p.lastStderr(ctx, c))
}

func (p *Provider) lastStderr(ctx context.Context, c container.InspectResponse) string {
	if words := p.readLog(ctx, c.ID, container.LogsOptions{ShowStderr: true, Since: c.State.StartedAt}); words != "" {
		return words
	}
	// A busy engine may record the start later than the output of a guest that fails at once.
	return p.readLog(ctx, c.ID, container.LogsOptions{ShowStderr: true, Tail: "1"})
}

func (p *Provider) readLog(ctx context.Context, id string, options container.LogsOptions) string {
	log, err := p.api.ContainerLogs(ctx, id, options)
	if err != nil {
		return ""
	}
	defer log.Close()
	var words bytes.Buffer
	if _, err := stdcopy.StdCopy(&words, &words, io.LimitReader(log, maxLog)); err != nil && !errors.Is(err, io.EOF) {
		return ""
	}
	return text.Head(strings.TrimSpace(words.String()), maxErrorText)
}

const (
	stopRecordTimeout = 3 * time.Second
	greeting          = "sandbox-mcp " // how every version of the protocol starts
	readAhead         = 64 << 10
)

// A stream is a relay's standard input and output. The engine frames the output, to mix standard error in.
// When it ends by itself, Read's error says why.
type stream struct {
	net.Conn
	frames *bufio.Reader
	left   int64 // of the present frame
	stderr strings.Builder
	end    error

	explain func(context.Context) error
	ctx     context.Context //nolint:containedctx // Close must interrupt a Read that is asking the engine.
	cancel  context.CancelFunc
}

func newStream(attached types.HijackedResponse, explain func(context.Context) error) *stream {
	ctx, cancel := context.WithCancel(context.Background())
	return &stream{Conn: attached.Conn, frames: bufio.NewReaderSize(attached.Reader, readAhead), explain: explain, ctx: ctx, cancel: cancel}
}

func (s *stream) Close() error {
	s.cancel()
	return s.Conn.Close()
}

func (s *stream) Read(p []byte) (int, error) {
	for s.left == 0 && s.end == nil {
		s.fail(s.nextFrame())
	}
	if s.end != nil {
		return 0, s.end
	}
	n, err := s.frames.Read(p[:min(int64(len(p)), s.left)])
	s.left -= int64(n)
	s.fail(err)
	return n, s.end
}

// awaitGuest waits for the guest's greeting, and leaves it unread. If the engine cannot start the relay, its error
// message comes instead.
func (s *stream) awaitGuest(ctx context.Context) error {
	stop := context.AfterFunc(ctx, func() { _ = s.Close() })
	if _, err := s.Read(nil); err == nil {
		if first, _ := s.frames.Peek(int(min(s.left, maxErrorText))); !bytes.HasPrefix(first, []byte(greeting)) {
			s.stderr.Reset()
			s.stderr.Write(first)
			s.fail(io.EOF)
		}
	}
	if !stop() {
		return ctx.Err()
	}
	return s.end
}

// nextFrame reads a header, and the rest of a frame that is not standard output.
func (s *stream) nextFrame() error {
	var header [8]byte
	if _, err := io.ReadFull(s.frames, header[:]); err != nil {
		return err
	}
	size := int64(binary.BigEndian.Uint32(header[4:]))
	if stdcopy.StdType(header[0]) == stdcopy.Stdout {
		s.left = size
		return nil
	}
	kept := min(size, int64(maxErrorText-s.stderr.Len()))
	if _, err := io.CopyN(&s.stderr, s.frames, kept); err != nil {
		return err
	}
	_, err := io.CopyN(io.Discard, s.frames, size-kept)
	return err
}

// fail records the end of the stream, with the best cause that can be found.
func (s *stream) fail(err error) {
	s.end = err
	if err == nil || s.ctx.Err() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(s.ctx, 2*pingTimeout)
	defer cancel()
	if cause := s.explain(ctx); cause != nil {
		s.end = cause
	} else if words := strings.TrimSpace(s.stderr.String()); words != "" {
		s.end = errs.Unavailable.Errorf("its relay said %q", words)
	}
}
