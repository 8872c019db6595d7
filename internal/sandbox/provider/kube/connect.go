package kube

import (
	"bufio"
	"cmp"
	"context"
	"io"
	"time"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

const (
	// connectTimeout is how long Connect retries, since a pod's status lags behind its container.
	connectTimeout  = 5 * time.Second
	greetingTimeout = 30 * time.Second
	shutdownTimeout = 3 * time.Second
)

// Connect implements [provider.Provider]. A pod that was deleted or evicted is errs.NotFound.
func (p *Provider) Connect(ctx context.Context, spec provider.Spec) (io.ReadWriteCloser, error) {
	var last error
	for start := time.Now(); ; {
		found, err := p.get(ctx, spec.ID)
		switch {
		case err != nil:
			return nil, err
		case found.endReason() != "":
			return nil, errs.NotFound.Errorf("the pod %s/%s is gone: %s", p.options.Namespace, spec.ID, found.endReason())
		case found.unfinished():
			return nil, errs.NotFound.Errorf("the pod %s/%s was never finished", p.options.Namespace, spec.ID)
		case found.superseded(spec):
			return nil, errs.NotFound.Errorf("the pod %s/%s has the files of an earlier time", p.options.Namespace, spec.ID)
		case last != nil && time.Since(start) > connectTimeout:
			return nil, errs.Unavailable.Errorf("cannot connect to the pod %s/%s: %w", p.options.Namespace, spec.ID, last)
		case found.status(mainContainer).State.Running == nil:
			if _, err := p.await(ctx, spec.ID, mainContainer, spec.Image); err != nil {
				return nil, err
			}
		}
		stream, err := p.relay(ctx, found)
		if err == nil || forbidden(err) {
			return stream, err
		}
		last = err
		if provider.Sleep(ctx, 2*pollInterval) != nil {
			return nil, ctx.Err()
		}
	}
}

// relay returns once the guest has begun its greeting, since exec reports most failures only in the stream.
func (p *Provider) relay(ctx context.Context, to *pod) (io.ReadWriteCloser, error) {
	ctx, cancel := context.WithTimeout(ctx, greetingTimeout)
	defer cancel()
	stream, err := p.client.Exec(ctx, p.podPath(to.Metadata.Name), mainContainer, guestPath, "guest", "relay", "--socket", guestSocket)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
	_, _ = io.WriteString(stream, to.Metadata.Annotations[annotationSecret]) // A dead stream shows in the read, with its cause.
	output := bufio.NewReader(stream)
	if _, err := output.Peek(1); !stop() || err != nil {
		_ = stream.Close()
		return nil, cmp.Or(ctx.Err(), err)
	}
	return struct {
		io.Reader
		io.WriteCloser
	}{output, stream}, nil
}

// endProcesses ends the commands and every host's connection now. The kubelet does so too, but only
// seconds after the pod has gone, so a failure here loses nothing else.
func (p *Provider) endProcesses(ctx context.Context, in *pod) {
	ctx, cancel := context.WithTimeout(ctx, shutdownTimeout)
	defer cancel()
	if stream, err := p.relay(ctx, in); err == nil {
		_, _ = provider.CallOnce(ctx, stream, wire.Shutdown, wire.None{})
	}
}
