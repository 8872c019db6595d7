package egress

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"net/url"
	"time"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
)

const (
	dialTimeout = 30 * time.Second
	// headStart is how long an address has before the next is tried beside it, as RFC 8305 suggests.
	headStart = 250 * time.Millisecond
	// maxAttempts bounds the sockets that one name with many addresses can cost.
	maxAttempts = 6
)

// A route is the way to a target that was admitted.
type route struct {
	target
	addresses []netip.Addr
	decision  policy.Decision // under which it was admitted
	via       *url.URL        // the upstream proxy, or nil
	inside    Dial            // or nil, for a target outside the sandbox
}

// tunnel opens a byte stream to the target.
func (r route) tunnel(ctx context.Context) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if r.inside != nil {
		return r.inside(ctx)
	}
	if r.via != nil {
		return tunnelThrough(ctx, r.via, r.target)
	}
	return dialAny(ctx, r.addresses, r.port)
}

// dialAny returns the first connection to any of the addresses, so that a broken IPv6 route costs
// only a moment. net.Dialer does the same, but only for names that it resolves itself.
func dialAny(ctx context.Context, addresses []netip.Addr, port int) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type attempt struct {
		conn net.Conn
		err  error
	}
	var winner net.Conn
	var failure error
	waiting, running, done := alternateFamilies(addresses), 0, make(chan attempt)
	for len(waiting)+running > 0 {
		var next <-chan time.Time
		if len(waiting) > 0 {
			address := netip.AddrPortFrom(waiting[0], uint16(port)).String()
			waiting, running, next = waiting[1:], running+1, time.After(headStart)
			go func() {
				conn, err := (&net.Dialer{}).DialContext(ctx, "tcp", address)
				done <- attempt{conn, err}
			}()
		}
		select {
		case <-next:
		case a := <-done:
			running--
			switch {
			case a.err != nil:
				failure = cmp.Or(failure, a.err)
			case winner != nil:
				a.conn.Close()
			default:
				winner, waiting = a.conn, nil
				cancel()
			}
		}
	}
	if winner == nil {
		return nil, errs.Unavailable.Errorf("%w", failure)
	}
	return winner, nil
}

func alternateFamilies(addresses []netip.Addr) []netip.Addr {
	var first, second, mixed []netip.Addr
	for _, addr := range addresses {
		if addr.Is4() == addresses[0].Is4() {
			first = append(first, addr)
		} else {
			second = append(second, addr)
		}
	}
	for ; len(first)+len(second) > 0 && len(mixed) < maxAttempts; first, second = second, first {
		if len(first) > 0 {
			mixed, first = append(mixed, first[0]), first[1:]
		}
	}
	return mixed
}
