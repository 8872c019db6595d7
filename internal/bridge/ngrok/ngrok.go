// Package ngrok gives a public HTTPS address to a listener, through the ngrok service.
//
// A tunnel is one session with one endpoint. A missing or refused token fails at once, and no error or
// log quotes it. A broken connection is made again under the same URL. A tunnel that cannot open leaves
// nothing behind.
package ngrok

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	sdk "golang.ngrok.com/ngrok/v2"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
)

const (
	// TokenVariable holds the user's authtoken.
	TokenVariable = "NGROK_AUTHTOKEN"
	// SkipWarningHeader keeps the free plan from answering with its page for browsers.
	SkipWarningHeader = "ngrok-skip-browser-warning"

	defaultTimeout = 15 * time.Second
	// unbindTimeout bounds the release of the endpoint, in case the service has stopped answering.
	unbindTimeout = 2 * time.Second
)

// Options set up a [Tunnel].
type Options struct {
	Token   string
	Log     *slog.Logger  // nil discards
	Timeout time.Duration // for opening; zero is 15 s

	// Address is a host:port in place of ngrok's usual one, and then the only one that is dialled.
	Address string
	// CAFile has the authorities of the service's certificate in PEM, in place of ngrok's own.
	CAFile string
}

// A Tunnel is a [net.Listener] for the plain HTTP that reaches its URL.
type Tunnel struct {
	endpoint sdk.EndpointListener
	agent    sdk.Agent
	log      *slog.Logger
	masker   *mask.Masker

	session     context.Context
	end         context.CancelCauseFunc
	lastFailure atomic.Pointer[error] // why the last connection failed
	opened      atomic.Bool
	closed      atomic.Bool
	closing     sync.Once
}

// Open connects and binds an endpoint. ctx bounds only that.
func Open(ctx context.Context, options Options) (*Tunnel, error) {
	token := strings.TrimSpace(options.Token)
	if token == "" {
		return nil, errs.InvalidArgument.Errorf("ngrok needs an authtoken: set %s to the one on your ngrok dashboard", TokenVariable)
	}
	authorities, err := readAuthorities(options.CAFile)
	if err != nil {
		return nil, errs.InvalidArgument.Errorf("read the authorities for ngrok: %w; check bridge.ngrok.connect_cas", err)
	}
	t := &Tunnel{log: cmp.Or(options.Log, slog.New(slog.DiscardHandler)), masker: mask.New(token)}
	// The SDK ends the session with the context that opened it, so that cannot be the caller's.
	t.session, t.end = context.WithCancelCause(context.Background())
	timeout := cmp.Or(options.Timeout, defaultTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, errors.New("no answer within "+timeout.String()))
	defer cancel()
	stop := context.AfterFunc(ctx, func() { t.end(context.Cause(ctx)) })
	err = t.open(token, options.Address, authorities)
	if !stop() || t.session.Err() != nil {
		err = cmp.Or(context.Cause(t.session), context.Cause(ctx))
	}
	if err != nil {
		_ = t.Close()
		return nil, t.explain("open the ngrok tunnel", err)
	}
	t.opened.Store(true)
	return t, nil
}

func readAuthorities(file string) (*x509.CertPool, error) {
	if file == "" {
		return nil, nil
	}
	pool := x509.NewCertPool()
	content, err := os.ReadFile(file)
	if err == nil && !pool.AppendCertsFromPEM(content) {
		err = errors.New(file + " holds no certificate in PEM")
	}
	return pool, err
}

func (t *Tunnel) open(token, address string, authorities *x509.CertPool) (err error) {
	settings := []sdk.AgentOption{sdk.WithAuthtoken(token), sdk.WithAutoConnect(false), sdk.WithEventHandler(t.onEvent)}
	if address != "" {
		settings = append(settings, sdk.WithAgentConnectURL(address))
	}
	if authorities != nil {
		settings = append(settings, sdk.WithAgentConnectCAs(authorities))
	}
	settings = append(settings, sdk.WithDialer(dialer{address, t.session}))
	if t.agent, err = sdk.NewAgent(settings...); err != nil {
		return err
	}
	if err := t.agent.Connect(t.session); err != nil {
		return err
	}
	t.endpoint, err = t.agent.Listen(t.session)
	return err
}

// A dialer's connections end with the session. That is the only way to interrupt the SDK's calls.
type dialer struct {
	only    string // or "" for any address
	session context.Context
}

func (d dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(d.session, network, address)
}

func (d dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if d.only != "" && address != d.only {
		return nil, errors.New(address + " is not bridge.ngrok.connect_url")
	}
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return sessionConn{conn, context.AfterFunc(d.session, func() { _ = conn.Close() })}, nil
}

type sessionConn struct {
	net.Conn
	release func() bool
}

func (c sessionConn) Close() error {
	c.release()
	return c.Conn.Close()
}

// onEvent runs under the agent's lock, so it must not call the agent.
func (t *Tunnel) onEvent(event sdk.Event) {
	switch e := event.(type) {
	case *sdk.EventAgentConnectSucceeded:
		if t.lastFailure.Swap(nil) != nil && t.opened.Load() {
			t.log.Warn("the ngrok tunnel is connected again")
		}
	case *sdk.EventAgentDisconnected:
		if e.Error == nil || t.session.Err() != nil || t.closed.Load() {
			return
		}
		// The SDK would try a refused token for ever. Later, other refusals may pass, such as that
		// of a URL which the broken session still holds.
		if code := codeOf(e.Error); refusesToken(code) || code != "" && !t.opened.Load() {
			t.end(e.Error)
		} else if t.lastFailure.Swap(&e.Error) == nil && t.opened.Load() {
			t.log.Warn("the ngrok tunnel broke, and is being connected again", "error", t.masker.Mask(e.Error.Error()))
		}
	}
}

type coded interface {
	error
	ErrorCode() string
}

func codeOf(err error) string {
	if refusal, ok := errors.AsType[coded](err); ok {
		return refusal.ErrorCode()
	}
	return ""
}

func refusesToken(code string) bool {
	switch strings.TrimPrefix(code, "ERR_NGROK_") {
	case "105", "106", "107", "4018":
		return true
	}
	return false
}

// explain wraps nothing, since the service's own words may quote the token.
func (t *Tunnel) explain(doing string, err error) error {
	if code := codeOf(err); refusesToken(code) {
		return errs.Denied.Errorf("%s: the service refused the token (%s); set %s to the one on your ngrok dashboard", doing, code, TokenVariable)
	}
	why := err.Error()
	if lastFailure := t.lastFailure.Load(); lastFailure != nil {
		why += ", after: " + (*lastFailure).Error()
	}
	return errs.Unavailable.Errorf("%s: %s", doing, strings.Join(strings.Fields(t.masker.Mask(why)), " "))
}

// URL is the public address, without a slash at its end.
func (t *Tunnel) URL() string { return strings.TrimSuffix(t.endpoint.URL().String(), "/") }

// Addr names the endpoint.
func (t *Tunnel) Addr() net.Addr { return t.endpoint.Addr() }

// Accept fails with [net.ErrClosed] after Close, and with the reason if the service ended the tunnel.
func (t *Tunnel) Accept() (net.Conn, error) {
	conn, err := t.endpoint.Accept()
	switch {
	case err == nil:
		return conn, nil
	case t.closed.Load():
		return nil, net.ErrClosed
	}
	return nil, t.explain("the ngrok tunnel ended", cmp.Or(context.Cause(t.session), err))
}

// Close gives the endpoint up and ends the session. It can be repeated, and never fails.
func (t *Tunnel) Close() error {
	t.closing.Do(func() {
		t.closed.Store(true)
		defer time.AfterFunc(unbindTimeout, func() { t.end(net.ErrClosed) }).Stop()
		if t.endpoint != nil {
			_ = t.endpoint.Close() // The end of the session frees the URL too, if more slowly.
		}
		t.end(net.ErrClosed)
		if t.agent != nil {
			_ = t.agent.Disconnect()
		}
	})
	return nil
}
