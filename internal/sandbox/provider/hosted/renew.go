package hosted

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/remote"
	"sandbox-mcp/internal/support/poll"
)

const (
	// renewEvery leaves time for several failed renewals within [OffAfter].
	renewEvery = time.Minute
	// idleAfter is how long a connected sandbox may have no call and no process before it is stopped. A server may
	// stay connected all night, and the service charges for each minute.
	idleAfter = 15 * time.Minute
	// idleTraffic is more than a stream carries between two renewals just to stay alive.
	idleTraffic = 16 << 10
)

// A connection is a stream whose machine is kept on until it is closed.
type connection struct {
	io.ReadWriteCloser
	disconnect func()
	traffic    atomic.Int64 // bytes since the last renewal
}

func (c *connection) Read(p []byte) (int, error) {
	n, err := c.ReadWriteCloser.Read(p)
	c.traffic.Add(int64(n))
	return n, err
}

func (c *connection) Write(p []byte) (int, error) {
	c.traffic.Add(int64(len(p)))
	return c.ReadWriteCloser.Write(p)
}

func (c *connection) Close() error {
	c.disconnect()
	return c.ReadWriteCloser.Close()
}

// onFor returns how long a sandbox's machine must stay on after a use.
func onFor(spec provider.Spec) time.Duration {
	if spec.Linger {
		return max(cmp.Or(spec.IdleTimeout, Forever), OffAfter)
	}
	return OffAfter
}

// renew keeps a machine on until ctx ends. It stops an idle one instead, and with that every stream.
func (p *Provider) renew(ctx context.Context, c *connection, m Machine, spec provider.Spec) {
	wait := p.options.RenewEvery
	if spec.NoStart {
		wait /= 10 // A stream that lasts is no look at the status, but replaces one that was dropped a while ago.
	}
	spec.NoStart = true
	for ; poll.Sleep(ctx, wait) == nil; wait = p.options.RenewEvery {
		info, err := p.guestInfo(ctx, m, spec)
		// The guest counts only the start of a call, and a copy over a slow line can be one long call.
		quiet := c.traffic.Swap(0) < idleTraffic
		switch {
		case errors.Is(err, provider.ErrStopped):
			return
		case err == nil && quiet && !info.Linger && info.Processes == 0 && info.Idle >= p.options.IdleAfter:
			_ = p.Stop(p.open, spec.ID) // This outlasts the stream. If it fails, the next round tries again.
			continue
		case err == nil:
			spec.Linger = info.Linger
		}
		_ = m.KeepOn(ctx, onFor(spec)) // The next round tries again.
	}
}

func (p *Provider) guestInfo(ctx context.Context, m Machine, spec provider.Spec) (wire.GuestInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	session, err := p.client.Ask(ctx, m, p.request(remote.Connect, spec))
	if err != nil {
		return wire.GuestInfo{}, err
	}
	return provider.CallOnce(ctx, session, wire.Info, wire.None{})
}
