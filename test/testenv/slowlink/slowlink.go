// Package slowlink is a relay that stands for a distant network. It delays, counts, cuts and silences what passes.
package slowlink

import (
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// inFlight is how many reads of up to 64 KiB may be on their way in one direction.
const inFlight = 1024

// A Relay passes the connections to a port on loopback on to a server. It lasts until its test ends.
type Relay struct {
	Address string // where it listens

	mu        sync.Mutex
	roundTrip time.Duration
	down      bool
	pairs     map[*pair]bool
	traffic   Traffic
	arrived   [2]int       // the highest trip that has reached the server, and the client
	cutAfter  int64        // bytes until the next cut
	nextCut   func() int64 // nil if there is none
}

// Traffic is what has passed a relay.
type Traffic struct {
	Up, Down    int64 // bytes to and from the server
	Connections int
	// RoundTrips is the longest chain of bytes to the server and back in which each step was sent after the one before
	// had arrived. It can count too many, when the client is held up for as long as a round trip, but never too few.
	RoundTrips int
}

type pair struct {
	client, server net.Conn
	silent         bool
}

// New starts a relay to a server's address, without a delay.
func New(tb testing.TB, network, address string) *Relay {
	tb.Helper()
	listener, err := new(net.ListenConfig).Listen(tb.Context(), "tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	r := &Relay{Address: listener.Addr().String(), pairs: map[*pair]bool{}}
	var group sync.WaitGroup
	tb.Cleanup(func() {
		_ = listener.Close()
		r.SetDown(true)
		group.Wait()
	})
	group.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			group.Go(func() { r.serve(client, network, address) })
		}
	})
	return r
}

// SetRoundTrip sets the time that the relay adds to a round trip.
func (r *Relay) SetRoundTrip(length time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.roundTrip = length
}

// SetDown cuts every connection, and with down refuses new ones. What is on its way is lost.
func (r *Relay) SetDown(down bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.down = down
	r.cut()
}

func (r *Relay) cut() {
	for p := range r.pairs {
		_, _ = p.client.Close(), p.server.Close()
	}
}

// CutAfter cuts every connection each time that as many bytes have passed as next gives. Nil ends that.
func (r *Relay) CutAfter(next func() int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.nextCut = next
	if next != nil {
		r.cutAfter = next()
	}
}

// Silence has the present connections lose all that is sent from now on, their ends included.
func (r *Relay) Silence() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for p := range r.pairs {
		p.silent = true
	}
}

// Measure returns what passes while action runs.
func (r *Relay) Measure(action func()) Traffic {
	r.mu.Lock()
	before := r.traffic
	// What is still on its way belongs to no later trip.
	before.RoundTrips = r.arrived[toServer] + 1
	r.arrived = [2]int{before.RoundTrips, before.RoundTrips}
	r.mu.Unlock()
	action()
	r.mu.Lock()
	defer r.mu.Unlock()
	return Traffic{r.traffic.Up - before.Up, r.traffic.Down - before.Down, r.traffic.Connections - before.Connections, r.arrived[toClient] - before.RoundTrips}
}

const (
	toServer = iota
	toClient
)

func (r *Relay) serve(client net.Conn, network, address string) {
	defer client.Close()
	server, err := net.Dial(network, address) //nolint:noctx // Clean-up may connect after the test's context has ended.
	if err != nil {
		return
	}
	defer server.Close()
	p := &pair{client: client, server: server}
	r.mu.Lock()
	if r.down {
		r.mu.Unlock()
		return
	}
	r.pairs[p] = true
	r.traffic.Connections++
	r.mu.Unlock()

	var both sync.WaitGroup
	both.Go(func() { r.pass(p, toServer, client, server) })
	r.pass(p, toClient, server, client)
	both.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.pairs, p)
}

type packet struct {
	data []byte // none for the end
	due  time.Time
	trip int
}

// pass carries one direction of a connection.
func (r *Relay) pass(p *pair, direction int, from, to net.Conn) {
	packets := make(chan packet, inFlight)
	go func() {
		defer close(packets)
		buffer := make([]byte, 64<<10)
		for n := 1; n > 0; {
			n, _ = from.Read(buffer)
			packets <- r.depart(direction, append([]byte{}, buffer[:n]...))
		}
	}()
	for next := range packets {
		time.Sleep(time.Until(next.due))
		switch data, cut, silent := r.arrive(p, direction, next); {
		case silent:
		case len(next.data) == 0:
			_ = to.(interface{ CloseWrite() error }).CloseWrite()
		default:
			if _, err := to.Write(data); err != nil {
				_ = from.Close()
			}
			if cut {
				r.mu.Lock()
				r.cut()
				r.mu.Unlock()
			}
		}
	}
}

func (r *Relay) depart(direction int, data []byte) packet {
	r.mu.Lock()
	defer r.mu.Unlock()
	trip := r.arrived[toServer]
	if direction == toServer {
		trip = r.arrived[toClient] + 1
	}
	return packet{data, time.Now().Add(r.roundTrip / 2), trip}
}

// arrive counts a packet, and returns as much of it as comes before the next cut.
func (r *Relay) arrive(p *pair, direction int, next packet) (data []byte, cut, silent bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p.silent {
		return nil, false, true
	}
	data = next.data
	if r.nextCut != nil {
		r.cutAfter -= int64(len(data))
		if cut = r.cutAfter < 0; cut {
			data, r.cutAfter = data[:int64(len(data))+r.cutAfter], r.nextCut()
		}
	}
	r.arrived[direction] = max(r.arrived[direction], next.trip)
	*[]*int64{&r.traffic.Up, &r.traffic.Down}[direction] += int64(len(data))
	return data, cut, false
}
