// Package cluster is a small client of the Kubernetes API: JSON requests, and exec over a WebSocket.
//
// Of client-go it uses only the transport, for TLS and credentials. The typed clients, rest and clientcmd do work each
// time the program starts, and the same program is every sandbox's guest and relay. clientcmd alone would add about a
// millisecond to each start, and 12 modules to the build, so this package reads the kubeconfig itself.
//
// Every request has a timeout. A failure is errs.Unavailable, and wraps a [*Refusal] if the API
// server itself answered.
package cluster

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/client-go/transport"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

const (
	dialTimeout    = 5 * time.Second
	requestTimeout = 20 * time.Second
	idleTimeout    = 30 * time.Second
	maxAnswer      = 64 << 20
	maxErrorText   = 4 << 10
	maxAttempts    = 4 // of a request that the server asks to have again later
)

// A Client talks to one API server. It is safe for concurrent use.
type Client struct {
	server      string
	config      *transport.Config
	tls         *tls.Config
	connections atomic.Pointer[http.Transport]
	requests    http.RoundTripper
	pingEvery   time.Duration
}

// New reads the configuration. It contacts nothing.
func New(options Options) (*Client, error) {
	client, err := newClient(options)
	if err != nil {
		return nil, errs.Unavailable.Errorf("cannot use Kubernetes: %w", err)
	}
	return client, nil
}

func newClient(options Options) (*Client, error) {
	s, u, err := options.choose()
	if err != nil {
		return nil, err
	}
	if address, err := url.Parse(s.URL); err != nil || address.Scheme != "https" && address.Scheme != "http" || address.User != nil {
		return nil, errors.New("the context's cluster has no server of the form https://HOST:PORT; correct the kubeconfig")
	}
	c := &Client{server: strings.TrimSuffix(s.URL, "/"), pingEvery: pingInterval}
	if c.config, err = transportFor(s, u, c.reconnect); err != nil {
		return nil, err
	}
	if c.tls, err = transport.TLSConfigFor(c.config); err != nil {
		return nil, err
	}
	c.reconnect()
	c.requests, err = transport.HTTPWrappersForConfig(c.config, roundTripper(func(r *http.Request) (*http.Response, error) {
		return c.connections.Load().RoundTrip(r)
	}))
	return c, err
}

// reconnect makes later requests use new connections, since a connection keeps the certificate that it began with. An old one
// that is busy closes once it has been idle. Streams stay, as the server judges them only when they start.
func (c *Client) reconnect() {
	old := c.connections.Swap(&http.Transport{
		Proxy: c.config.Proxy, DialContext: (&net.Dialer{Timeout: dialTimeout}).DialContext,
		TLSClientConfig: c.tls.Clone(), TLSHandshakeTimeout: dialTimeout, IdleConnTimeout: idleTimeout,
		ForceAttemptHTTP2: true, HTTP2: &http.HTTP2Config{SendPingTimeout: 2 * dialTimeout, PingTimeout: dialTimeout},
	})
	if old != nil {
		old.CloseIdleConnections()
	}
}

// Server returns the API server's URL.
func (c *Client) Server() string { return c.server }

// Close releases idle connections. It leaves streams open.
func (c *Client) Close() { c.connections.Load().CloseIdleConnections() }

// A Refusal is the API server's own account of a failure.
type Refusal struct {
	Kind    string `json:"kind"`
	Code    int    `json:"code"`
	Message string `json:"message"`
}

func (r *Refusal) Error() string { return r.Message }

// Refused reports whether the API server answered with this HTTP status. The answer of a proxy in
// front of it does not count: its 404 does not mean that a pod is gone.
func Refused(err error, code int) bool {
	refusal, ok := errors.AsType[*Refusal](err)
	return ok && refusal.Code == code
}

// Cause returns the API server's own words for err, without the remedy, or else err.
func Cause(err error) error {
	if refusal, ok := errors.AsType[*Refusal](err); ok {
		return refusal
	}
	return err
}

// Get reads the object at path, which may have a query.
func (c *Client) Get(ctx context.Context, path string, into any) error {
	return c.do(ctx, http.MethodGet, path, nil, into)
}

// Post creates an object, and reads the answer unless into is nil.
func (c *Client) Post(ctx context.Context, path string, object, into any) error {
	return c.do(ctx, http.MethodPost, path, object, into)
}

// Delete removes the object at path at once, if it still has this UID. Its being gone is no failure.
func (c *Client) Delete(ctx context.Context, path, uid string) error {
	var options struct {
		Grace         int `json:"gracePeriodSeconds"`
		Preconditions struct {
			UID string `json:"uid"`
		} `json:"preconditions"`
	}
	options.Preconditions.UID = uid
	if err := c.do(ctx, http.MethodDelete, path, options, nil); !Refused(err, http.StatusNotFound) && !Refused(err, http.StatusConflict) {
		return err
	}
	return nil
}

func (c *Client) do(ctx context.Context, method, path string, object, into any) error {
	bounded, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	response, err := c.send(bounded, method, path, object)
	if err != nil {
		return c.unreachable(ctx, err)
	}
	defer response.Body.Close()
	if response.StatusCode >= http.StatusMultipleChoices {
		return c.refused(response)
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	if err == nil && into != nil {
		err = json.Unmarshal(body, into)
	}
	if err != nil {
		return c.unreachable(ctx, err)
	}
	return nil
}

// send follows no redirect, which would take the credentials elsewhere.
func (c *Client) send(ctx context.Context, method, path string, object any) (*http.Response, error) {
	var body []byte
	if object != nil {
		var err error
		if body, err = json.Marshal(object); err != nil {
			return nil, err
		}
	}
	for attempt := 1; ; attempt++ {
		request, err := http.NewRequestWithContext(ctx, method, c.server+path, bytes.NewReader(body))
		if err != nil {
			return nil, err
		}
		request.Header = http.Header{"Accept": {"application/json"}, "Content-Type": {"application/json"}}
		response, err := c.requests.RoundTrip(request)
		if err != nil || response.StatusCode != http.StatusTooManyRequests || attempt == maxAttempts {
			return response, err
		}
		_ = response.Body.Close()
		seconds, _ := strconv.Atoi(cmp.Or(response.Header.Get("Retry-After"), "1"))
		if err := poll.Sleep(ctx, time.Duration(seconds)*time.Second); err != nil {
			return nil, fmt.Errorf("it is overloaded: %w", err)
		}
	}
}

func (c *Client) unreachable(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		err = ctx.Err()
	}
	return errs.Unavailable.Errorf("cannot reach the Kubernetes cluster at %s: %w; check that it is up, as with `kubectl version`", c.server, err)
}

func (c *Client) refused(response *http.Response) error {
	refusal := &Refusal{}
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorText)) // What came is enough to report.
	switch {
	case json.Unmarshal(body, refusal) != nil || refusal.Kind != "Status":
		return errs.Unavailable.Errorf("the Kubernetes cluster at %s answered %s; check its address and its health", c.server, response.Status)
	case refusal.Code == http.StatusUnauthorized:
		return errs.Unavailable.Errorf("the Kubernetes cluster at %s does not accept the credentials: %w; log in again", c.server, refusal)
	case refusal.Code == http.StatusForbidden && strings.Contains(refusal.Message, " cannot "):
		return errs.Unavailable.Errorf("a Kubernetes permission is missing: %w; grant the RBAC role in deploy/sandboxes/role.yaml", refusal)
	}
	return errs.Unavailable.Errorf("the Kubernetes cluster refused: %w", refusal)
}
