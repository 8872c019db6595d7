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
	"sandbox-mcp/internal/support/text"
)

const (
	// maxAtWork is how many requests one user may have open on a replica, to MCP and again to previews.
	maxAtWork = 256
	// maxHeld is how many bytes of bodies those may hold together.
	maxHeld = 128 << 20
)

// users is this replica's account of who does what.
type users struct {
	rate  rate.Limit
	burst int

	mu       sync.Mutex
	accounts map[string]*account // by tenant
	visits   map[*visit]bool
	clients  map[client]*presence
}

type account struct {
	limiter *rate.Limiter
	atWork  map[route]int
	held    int
}

// A client is a session, or on the revision that has none, a token.
type client struct{ tenant, token, session string }

type presence struct {
	visits int
	left   time.Time
}

// A visit is an admitted request.
type visit struct {
	token  auth.TeamToken
	client client
	route  route
	cancel context.CancelFunc
	held   int // guarded by users.mu
}

func newUsers(perSecond float64, burst int) *users {
	return &users{
		rate: rate.Limit(perSecond), burst: burst,
		accounts: map[string]*account{}, visits: map[*visit]bool{}, clients: map[client]*presence{},
	}
}

func tooMany(wait time.Duration, format string, args ...any) error {
	return &refusal{status: http.StatusTooManyRequests, retryAfter: int(math.Ceil(wait.Seconds())), err: errs.LimitExceeded.Errorf(format, args...)}
}

// enter admits a visit, which must then leave. Previews have no rate, as one page may load a thousand files.
func (u *users) enter(v *visit, now time.Time) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	a := u.accounts[v.client.tenant]
	if a == nil {
		a = &account{limiter: rate.NewLimiter(u.rate, u.burst), atWork: map[route]int{}}
		u.accounts[v.client.tenant] = a
	}
	if a.atWork[v.route] >= maxAtWork {
		return tooMany(time.Second, "you have %d requests open, which is the limit; wait for some to end", maxAtWork)
	}
	if v.route == routeMCP && !a.limiter.AllowN(now, 1) {
		wait := time.Duration((1 - a.limiter.TokensAt(now)) / float64(u.rate) * float64(time.Second))
		return tooMany(wait, "you are over the rate limit of %g requests a second; slow down", float64(u.rate))
	}
	a.atWork[v.route]++
	u.visits[v] = true
	if u.clients[v.client] == nil {
		u.clients[v.client] = &presence{}
	}
	u.clients[v.client].visits++
	return nil
}

// hold charges the user for more bytes of a body.
func (u *users) hold(v *visit, bytes int) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	a := u.accounts[v.client.tenant]
	if a.held+bytes > maxHeld {
		return tooMany(time.Second, "your open requests hold %s, which is the limit; wait for some to end", text.Size(maxHeld))
	}
	a.held, v.held = a.held+bytes, v.held+bytes
	return nil
}

// leave ends a visit. It reports whether the client is gone for good and has no other.
func (u *users) leave(v *visit, now time.Time, gone bool) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	a, p := u.accounts[v.client.tenant], u.clients[v.client]
	a.atWork[v.route]--
	a.held -= v.held
	delete(u.visits, v)
	p.visits, p.left = p.visits-1, now
	if gone = gone && p.visits == 0; gone {
		delete(u.clients, v.client)
	}
	return gone
}

func (u *users) open() []*visit {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Collect(maps.Keys(u.visits))
}

func (u *users) atWork() int {
	u.mu.Lock()
	defer u.mu.Unlock()
	return len(u.visits)
}

// sweep forgets the clients that have been away since before a time, and returns them.
func (u *users) sweep(before time.Time) (gone []client) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for c, p := range u.clients {
		if p.visits == 0 && p.left.Before(before) {
			gone = append(gone, c)
			delete(u.clients, c)
		}
	}
	return gone
}
