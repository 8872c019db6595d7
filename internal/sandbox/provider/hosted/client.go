package hosted

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/gorilla/websocket"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/support/text"
)

const (
	maxAttempts   = 5
	firstBackoff  = 250 * time.Millisecond
	maxRetryAfter = time.Minute // a service that asks for a longer wait gets no retry

	answerTimeout = 3 * time.Minute // from the end of a request; making a machine is the slowest
	maxAnswer     = 16 << 20
	maxComplaint  = 400 // characters shown of what a service says
)

// An Account says how to reach a service.
type Account struct {
	Service string // its name, for messages
	Address string // the base URL of its API
	Name    string // see [provider.Provider.Account]
	Token   string
	Remedy  string // how to supply a token, such as "set NAME to an API key"

	// Unusable, if not nil, is the error of every request. A provider must open even without a token: the manager
	// would otherwise lose its address, and take the sandbox's engine for changed.
	Unusable error
}

// A Client makes the requests of one account. It uses only TLS, follows no redirect, waits out rate limits, and keeps
// the token out of its errors.
type Client struct {
	account Account
	http    *http.Client
	dialer  *websocket.Dialer
}

// NewClient contacts nothing. With nil roots it trusts the system's.
func NewClient(account Account, roots *x509.CertPool) *Client {
	account.Address, account.Token = strings.TrimRight(account.Address, "/"), strings.TrimSpace(account.Token)
	switch {
	case account.Token == "":
		account.Unusable = errs.Unavailable.Errorf("there is no token for %s; %s, where sandbox-mcp is started", account.Service, account.Remedy)
	case strings.ContainsFunc(account.Token, func(r rune) bool { return r <= ' ' || r > unicode.MaxASCII }):
		account.Unusable = errs.Unavailable.Errorf("the token for %s has a space or another character that no token has; %s", account.Service, account.Remedy)
	}
	return &Client{
		account: account,
		http: &http.Client{
			Transport: &http.Transport{
				Proxy: http.ProxyFromEnvironment, TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true,
				TLSHandshakeTimeout: dialTimeout, ResponseHeaderTimeout: answerTimeout, IdleConnTimeout: 90 * time.Second,
			},
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
		dialer: &websocket.Dialer{
			Proxy: http.ProxyFromEnvironment, TLSClientConfig: &tls.Config{RootCAs: roots},
			HandshakeTimeout: dialTimeout, ReadBufferSize: bufferSize, WriteBufferSize: bufferSize,
		},
	}
}

// A Request is one call of an API.
type Request struct {
	Method string
	Path   string // below the account's address, or else a whole URL that the service gave
	Query  url.Values
	Header http.Header
	JSON   any    // the body, if not nil
	Body   []byte // the body otherwise

	// Once is for a request that must not take effect twice. It is repeated only after a rate limit.
	Once bool
}

// A refusal is an answer that is no success.
type refusal struct {
	status int
	text   string
	wait   time.Duration // what the service asked for, or 0
}

func (r *refusal) Error() string {
	return strings.TrimSuffix(fmt.Sprintf("%d %s: %s", r.status, http.StatusText(r.status), r.text), ": ")
}

// Status returns the HTTP status with which a request was refused, or 0.
func Status(err error) int {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r.status
	}
	return 0
}

// Do makes a request. It decodes a JSON answer into result, unless that is nil. A *[]byte gets the answer as it is.
func (c *Client) Do(ctx context.Context, request Request, result any) error {
	target, err := c.url(request)
	if err != nil {
		return err
	}
	header := c.header(request)
	if request.JSON != nil {
		request.Body, _ = json.Marshal(request.JSON) // A request is plain data.
		header.Set("Content-Type", "application/json")
	}
	var answer []byte
	err = c.retry(ctx, request.Once, func() error {
		r, err := http.NewRequestWithContext(ctx, request.Method, target.String(), bytes.NewReader(request.Body))
		if err != nil {
			return err
		}
		r.Header = header
		response, err := c.http.Do(r)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if response.StatusCode >= http.StatusMultipleChoices {
			return c.refusalOf(response)
		}
		answer, err = io.ReadAll(io.LimitReader(response.Body, maxAnswer))
		return err
	})
	if raw, ok := result.(*[]byte); ok {
		*raw = answer
	} else if err == nil && result != nil && json.Unmarshal(answer, result) != nil {
		return errs.Unavailable.Errorf("%s does not answer as the API of %s does; check the pool's address", target.Host, c.account.Service)
	}
	return err
}

// OpenSocket opens a WebSocket of the API.
func (c *Client) OpenSocket(ctx context.Context, request Request) (*websocket.Conn, error) {
	return c.openSocket(ctx, request, c.header(request))
}

func (c *Client) openSocket(ctx context.Context, request Request, header http.Header) (socket *websocket.Conn, _ error) {
	target, err := c.url(request)
	if err != nil {
		return nil, err
	}
	target.Scheme = "wss"
	err = c.retry(ctx, false, func() (err error) {
		var response *http.Response
		socket, response, err = c.dialer.DialContext(ctx, target.String(), header) //nolint:bodyclose // The dialer has read it.
		if err != nil && response != nil {
			return c.refusalOf(response)
		}
		return err
	})
	return socket, err
}

func (c *Client) url(request Request) (*url.URL, error) {
	if c.account.Unusable != nil {
		return nil, c.account.Unusable
	}
	if strings.HasPrefix(request.Path, "/") {
		request.Path = c.account.Address + request.Path
	}
	target, err := url.Parse(request.Path)
	if err != nil || target.Scheme != "https" || target.Host == "" {
		return nil, errs.Unavailable.Errorf("%s gave an address without TLS, so nothing was sent to it: %s", c.account.Service, c.Quote(request.Path))
	}
	if request.Query != nil {
		target.RawQuery = request.Query.Encode()
	}
	return target, nil
}

func (c *Client) header(request Request) http.Header {
	header := http.Header{"Authorization": {"Bearer " + c.account.Token}, "User-Agent": {"sandbox-mcp"}}
	for name, values := range request.Header {
		header[name] = values
	}
	return header
}

// retry calls try until it succeeds or fails for good, and gives the failure a class and a remedy.
func (c *Client) retry(ctx context.Context, once bool, try func() error) error {
	for attempt := 1; ; attempt++ {
		err := try()
		if err == nil {
			return nil
		} else if ctx.Err() != nil {
			return errs.Unavailable.Errorf("%s did not answer: %w", c.account.Service, ctx.Err())
		}
		wait, status := firstBackoff<<(attempt-1), Status(err)
		if refused, ok := errors.AsType[*refusal](err); ok {
			wait = max(wait, refused.wait)
		}
		_, badCertificate := errors.AsType[*tls.CertificateVerificationError](err)
		mayPass := status >= http.StatusInternalServerError || status == 0 && !badCertificate
		repeat := status == http.StatusTooManyRequests || mayPass && !once
		// The random part keeps processes that met a limit together from coming back together.
		if !repeat || attempt == maxAttempts || wait > maxRetryAfter || poll.Sleep(ctx, wait+rand.N(wait/4)) != nil {
			return c.explain(err, wait)
		}
	}
}

func (c *Client) explain(err error, wait time.Duration) error {
	switch service := c.account.Service; Status(err) {
	case 0:
		if failure, ok := errors.AsType[*url.Error](err); ok {
			err = failure.Err // Its own text has the whole URL, which may hold a script.
		}
		return errs.Unavailable.Errorf("cannot reach %s at %s: %s; check the network, and the pool's address", service, c.account.Address, c.Quote(err.Error()))
	case http.StatusUnauthorized, http.StatusForbidden:
		return errs.Unavailable.Errorf("%s refused the token (%w); %s", service, err, c.account.Remedy)
	case http.StatusNotFound:
		return errs.Unavailable.Errorf("%s answered %w; check its address, %s, and %s", service, err, c.account.Address, c.account.Remedy)
	case http.StatusPaymentRequired:
		return errs.LimitExceeded.Errorf("%s wants payment (%w); see to the account's plan", service, err)
	case http.StatusTooManyRequests:
		return errs.LimitExceeded.Errorf("the account is at a limit of %s (%w); try again in %v, or remove a sandbox", service, err, wait.Round(time.Second))
	default:
		return errs.Unavailable.Errorf("%s answered %w", service, err)
	}
}

func (c *Client) refusalOf(response *http.Response) *refusal {
	body, _ := io.ReadAll(io.LimitReader(response.Body, 64<<10)) // The status is enough.
	// Each service puts its message in another place, so a field of another type is expected.
	var said struct {
		Message string `json:"message"`
		Error   struct {
			Message string `json:"message"`
		} `json:"error"`
		Wait int `json:"retry_after_seconds"`
	}
	_ = json.Unmarshal(body, &said)
	for name, values := range response.Header {
		// Daytona adds the name of the limit to that of the header.
		if seconds, err := strconv.Atoi(values[0]); err == nil && strings.HasPrefix(name, "Retry-After") {
			said.Wait = max(said.Wait, seconds)
		}
	}
	return &refusal{response.StatusCode, c.Quote(cmp.Or(said.Message, said.Error.Message, string(body))), time.Duration(said.Wait) * time.Second}
}

// Quote makes what a service or a machine said fit for an error: one short line, without the token.
func (c *Client) Quote(said string) string {
	return text.Shorten(text.Line(strings.TrimSpace(strings.ReplaceAll(said, c.account.Token, "[token]"))), maxComplaint)
}

// changeTimeout bounds the wait for a machine to start or stop. Pulling a large image is the slowest case.
const changeTimeout = 15 * time.Minute

// Await calls look until it reports that a machine has done something, such as "start". It looks less often as
// time passes, since each look counts against the rate limit.
func (c *Client) Await(ctx context.Context, what string, look func() (done bool, _ error)) error {
	for start := time.Now(); time.Since(start) < changeTimeout; {
		if done, err := look(); done || err != nil {
			return err
		}
		if err := poll.Sleep(ctx, min(50*time.Millisecond+time.Since(start)/4, 3*time.Second)); err != nil {
			return err
		}
	}
	return errs.Unavailable.Errorf("the machine at %s did not %s within %v; its dashboard may say why", c.account.Service, what, changeTimeout)
}
