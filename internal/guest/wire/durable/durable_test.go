package durable

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

func TestMain(m *testing.M) {
	// The codecs have channels, which must not belong to the first test's bubble.
	_, _ = decompressor().DecodeAll(compressor().EncodeAll([]byte("a"), nil), nil)
	goleak.VerifyTestMain(m)
}

// A network joins a host and a guest in a bubble, where time passes only while all is waiting.
type network struct {
	host, guest *Link
	listener    Listener

	mu      sync.Mutex
	refusal error
	budget  func() int // the bytes that the host's end of the next connection passes; nil is any number
	last    *flaky
}

// A flaky connection ends after its budget, and loses everything once it is silent.
type flaky struct {
	net.Conn
	mu     sync.Mutex
	left   int
	silent bool
}

func (c *flaky) spend(n int) (allowed int, silent bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	allowed = min(n, c.left)
	c.left -= allowed
	return allowed, c.silent
}

func (c *flaky) Read(p []byte) (int, error) {
	for {
		n, err := c.Conn.Read(p)
		switch allowed, silent := c.spend(n); {
		case allowed < n:
			return allowed, errors.Join(io.ErrUnexpectedEOF, c.Close())
		case !silent || err != nil:
			return n, err
		}
	}
}

func (c *flaky) Write(p []byte) (int, error) {
	allowed, silent := c.spend(len(p))
	if silent {
		return len(p), nil
	}
	n, err := c.Conn.Write(p[:allowed])
	if allowed < len(p) {
		err = errors.Join(io.ErrClosedPipe, c.Close())
	}
	return n, err
}

func (n *network) connect(use func(*Link)) (io.ReadWriteCloser, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.refusal != nil {
		return nil, n.refusal
	}
	near, far := net.Pipe()
	go n.listener.Serve(far, use)
	n.last = &flaky{Conn: near, left: 1 << 30}
	if n.budget != nil {
		n.last.left = n.budget()
	}
	return n.last, nil
}

// cut drops the connection, and has new ones fail with refusal.
func (n *network) cut(refusal error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.refusal = refusal
	_ = n.last.Close()
}

func inBubble(t *testing.T, test func(*testing.T, *network)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		n, started := &network{}, make(chan *Link)
		first, _ := n.connect(func(l *Link) {
			started <- l
			<-l.Done()
		})
		n.host = Dial(first, func(context.Context) (io.ReadWriteCloser, error) { return n.connect(nil) })
		n.guest = <-started
		defer n.guest.Close()
		defer n.host.Close()
		synctest.Wait()
		test(t, n)
	})
}

func (n *network) requireWorks(t *testing.T) {
	t.Helper()
	for _, ends := range [][2]*Link{{n.host, n.guest}, {n.guest, n.host}} {
		_, err := ends[0].Calls.Write([]byte("hello"))
		require.NoError(t, err)
		got := make([]byte, 5)
		_, err = io.ReadFull(ends[1].Calls, got)
		require.NoError(t, err)
		require.Equal(t, "hello", string(got))
	}
}

func readError(from io.Reader) error {
	_, err := from.Read(make([]byte, 1))
	return err
}

func TestEveryByteArrivesOnceWhereverTheCutsAre(t *testing.T) {
	for seed := range uint64(10) {
		inBubble(t, func(t *testing.T, n *network) {
			cuts, count := rand.New(rand.NewPCG(seed, 0)), 0
			n.budget = func() int {
				count++
				return cuts.IntN([]int{50, 5000, 50_000}[cuts.IntN(3)])
			}
			n.cut(nil)
			var streams sync.WaitGroup
			for i, ends := range [][2]io.ReadWriter{{n.host.Calls, n.guest.Calls}, {n.guest.Calls, n.host.Calls}, {n.host.Bulk, n.guest.Bulk}, {n.guest.Bulk, n.host.Bulk}} {
				random, sent := rand.New(rand.NewPCG(seed, uint64(i+1))), make([]byte, 200_000)
				for j := range sent {
					sent[j] = byte(random.IntN(4 << (2 * i)))
				}
				streams.Go(func() {
					for rest := sent; len(rest) > 0; {
						written, err := ends[0].Write(rest[:min(len(rest), random.IntN(5000))])
						rest = rest[written:]
						if !assert.NoError(t, err) {
							return
						}
					}
				})
				streams.Go(func() {
					got := make([]byte, len(sent))
					_, err := io.ReadFull(ends[1], got)
					assert.True(t, err == nil && bytes.Equal(sent, got), "seed %d, stream %d: %v", seed, i, err)
				})
			}
			streams.Wait()
			n.mu.Lock()
			defer n.mu.Unlock()
			assert.Greater(t, count, 10)
		})
	}
}

func TestAnIdleLinkKeepsItsConnection(t *testing.T) {
	inBubble(t, func(t *testing.T, n *network) {
		first := n.last
		time.Sleep(time.Hour)
		assert.Same(t, first, n.last)
		n.requireWorks(t)
	})
}

func TestSilenceIsNoticed(t *testing.T) {
	inBubble(t, func(t *testing.T, n *network) {
		n.last.mu.Lock()
		n.last.silent = true
		n.last.mu.Unlock()
		start := time.Now()
		n.requireWorks(t)
		assert.LessOrEqual(t, time.Since(start), maxSilence+heartbeat)
	})
}

func TestAnOutage(t *testing.T) {
	inBubble(t, func(t *testing.T, n *network) {
		n.cut(errors.New("no route to host"))
		synctest.Wait()
		assert.True(t, n.guest.Down())
		err := n.host.Await(t.Context())
		require.ErrorIs(t, err, errs.Unavailable)
		require.ErrorContains(t, err, "out of reach for 20s (no route to host)")

		time.Sleep(MaxOutage - patience - 2*heartbeat)
		n.cut(nil)
		n.requireWorks(t)
		require.NoError(t, n.host.Await(t.Context()))
		assert.False(t, n.guest.Down())

		n.cut(errors.New("no route to host"))
		start := time.Now()
		err = readError(n.host.Calls)
		require.ErrorIs(t, err, errs.Unavailable)
		require.ErrorContains(t, err, "out of reach for two minutes (no route to host)")
		<-n.guest.Done()
		assert.InDelta(t, MaxOutage, time.Since(start), float64(2*heartbeat))
	})
}

func TestALinkEndsAtOnceWhenOneEndIsGone(t *testing.T) {
	for name, test := range map[string]struct {
		act  func(*testing.T, *network) (left *Link)
		want string
	}{
		"the host closes":  {func(_ *testing.T, n *network) *Link { _ = n.host.Close(); return n.guest }, "EOF"},
		"the guest closes": {func(_ *testing.T, n *network) *Link { _ = n.guest.Close(); return n.host }, "EOF"},
		"the guest died":   {func(_ *testing.T, n *network) *Link { n.cut(ErrGone); return n.host }, "no longer running"},
		"the host died": {func(t *testing.T, n *network) *Link {
			conn, _ := n.connect(nil)
			HangUp(t.Context(), conn, n.host.ID())
			return n.guest
		}, "EOF"},
		"another guest answers": {func(_ *testing.T, n *network) *Link {
			n.listener.mu.Lock()
			clear(n.listener.links)
			n.listener.mu.Unlock()
			n.cut(nil)
			return n.host
		}, "was restarted"},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, n *network) {
				start := time.Now()
				require.ErrorContains(t, readError(test.act(t, n).Calls), test.want)
				assert.Zero(t, time.Since(start))
			})
		})
	}
}

func TestWhatWasWrittenBeforeCloseArrives(t *testing.T) {
	inBubble(t, func(t *testing.T, n *network) {
		_, err := n.guest.Calls.Write([]byte("last words"))
		require.NoError(t, err)
		go n.guest.Close()
		got, err := io.ReadAll(n.host.Calls)
		require.NoError(t, err)
		assert.Equal(t, "last words", string(got))
	})
}

func TestOnlyItsOwnIDReachesALink(t *testing.T) {
	inBubble(t, func(t *testing.T, n *network) {
		conn, _ := n.connect(nil)
		HangUp(t.Context(), conn, ID{1})
		assert.False(t, poll.Closed(n.guest.Done()))
		n.requireWorks(t)
	})
}

func TestABrokenFrameEndsTheLink(t *testing.T) {
	bomb := compressor().EncodeAll(make([]byte, 2*maxBlock), nil)
	for name, f := range map[string]frame{
		"unknown kind":         {kind: 99},
		"unknown lane":         {kind: kindData, lane: laneCount},
		"too large":            {kind: kindData, payload: make([]byte, maxBlock+1)},
		"too large, unpacked":  {kind: kindData, compressed: true, payload: bomb},
		"after a gap":          {kind: kindData, number: 1},
		"confirms what is not": {kind: kindReport, received: 1},
	} {
		near, far := net.Pipe()
		l := Dial(near, func(context.Context) (io.ReadWriteCloser, error) { return nil, ErrGone })
		go func() { _, _ = far.Write(f.append(nil)) }()
		require.ErrorIs(t, readError(l.Calls), errBroken, name)
		require.NoError(t, l.Close())
	}
}
