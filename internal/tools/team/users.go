package team

import (
	"context"
	"maps"
	"math"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/support/errs"
)

// maxInFlight is how many requests one user may have open on a replica, to MCP and again to previews.
const maxInFlight = 256

// users tracks the requests and clients of each user on this replica, and enforces their limits.
type users struct {
	rate  rate.Limit
	burst int

	mu       sync.Mutex
	accounts map[string]*account // by tenant
	requests map[*activeRequest]bool
	clients  map[client]*clientActivity
}

type account struct {
	limiter  *rate.Limiter
	inFlight map[route]int
}

// A client is a session, or on the revision that has none, a token and the program that signed in.
type client struct{ tenant, token, session string }

type clientActivity struct {
	requests int
	left     time.Time
}

// An activeRequest is a request that was admitted and has not ended.
type activeRequest struct {
	token  auth.TeamToken
	client client
	route  route
	cancel context.CancelFunc
}

func newUsers(perSecond float64, burst int) *users {
	return &users{
		rate: rate.Limit(perSecond), burst: burst,
		accounts: map[string]*account{}, requests: map[*activeRequest]bool{}, clients: map[client]*clientActivity{},
	}
}

func tooMany(wait time.Duration, format string, args ...any) error {
	return &refusal{status: http.StatusTooManyRequests, retryAfter: int(math.Ceil(wait.Seconds())), err: errs.LimitExceeded.Errorf(format, args...)}
}

// enter admits a request, for which leave must then be called. Previews have no rate limit, since one page may load
// a thousand files.
func (u *users) enter(active *activeRequest, now time.Time) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	a := u.accounts[active.client.tenant]
	if a == nil {
		a = &account{limiter: rate.NewLimiter(u.rate, u.burst), inFlight: map[route]int{}}
		u.accounts[active.client.tenant] = a
	}
	if a.inFlight[active.route] >= maxInFlight {
		return tooMany(time.Second, "you have %d requests open, which is the limit; wait for some to end", maxInFlight)
	}
	if active.route == routeMCP && !a.limiter.AllowN(now, 1) {
		wait := time.Duration((1 - a.limiter.TokensAt(now)) / float64(u.rate) * float64(time.Second))
		return tooMany(wait, "you are over the rate limit of %g requests a second; slow down", float64(u.rate))
	}
	a.inFlight[active.route]++
	u.requests[active] = true
	if u.clients[active.client] == nil {
		u.clients[active.client] = &clientActivity{}
	}
	u.clients[active.client].requests++
	return nil
}

// leave ends a request. gone says that its client has disconnected. It reports whether that is so and the client
// has no other request.
func (u *users) leave(active *activeRequest, now time.Time, gone bool) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	a, p := u.accounts[active.client.tenant], u.clients[active.client]
	a.inFlight[active.route]--
	delete(u.requests, active)
	p.requests, p.left = p.requests-1, now
	if gone = gone && p.requests == 0; gone {
		delete(u.clients, active.client)
	}
	return gone
}

func (u *users) open() []*activeRequest {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Collect(maps.Keys(u.requests))
}

func (u *users) inFlight() int {
	u.mu.Lock()
	defer u.mu.Unlock()
	return len(u.requests)
}

// sweep forgets the clients that have been away since before a time, and returns them.
func (u *users) sweep(before time.Time) (gone []client) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for c, p := range u.clients {
		if p.requests == 0 && p.left.Before(before) {
			gone = append(gone, c)
			delete(u.clients, c)
		}
	}
	return gone
}
