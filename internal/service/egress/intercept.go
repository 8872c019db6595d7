package egress

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
)

// An Interception answers a client's HTTPS requests for one host and port, in place of a tunnel.
type Interception interface {
	// Certificate returns what the client is shown for the host.
	Certificate() *tls.Certificate
	// Handler gets only requests whose CONNECT target, server name and Host all name that host and port.
	http.Handler
	Close()
}

// intercept returns nil for a route whose TLS stays closed.
func (p *Proxy) intercept(ctx context.Context, way route) (Interception, error) {
	if p.options.Intercept == nil || way.inside != nil {
		return nil, nil
	}
	return p.options.Intercept(ctx, way.host, way.port, way.tunnel)
}

// serveIntercepted is the TLS server on a client's tunnel, until the client or ctx ends it.
func serveIntercepted(ctx context.Context, near net.Conn, to target, inner Interception) {
	defer context.AfterFunc(ctx, func() { abort(near) })()
	secure := tls.Server(near, &tls.Config{
		NextProtos: []string{"http/1.1"},
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			name, _ := canonicalHost(hello.ServerName)
			_, errAddr := netip.ParseAddr(to.host) // a client sends no name for an address
			if name != to.host && (errAddr != nil || hello.ServerName != "") {
				return nil, fmt.Errorf("the tunnel is for %s", to)
			}
			return inner.Certificate(), nil
		},
	})
	listener := &singleListener{Conn: secure, closed: make(chan struct{})}
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if named, err := targetOf(&url.URL{Scheme: "https", Host: r.Host}); err != nil || named != to {
				http.Error(w, fmt.Sprintf("sandbox-mcp: this tunnel is for %s, and the request's Host names another", to), http.StatusMisdirectedRequest)
				return
			}
			inner.ServeHTTP(w, r)
		}),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed || state == http.StateHijacked {
				close(listener.closed)
			}
		},
		BaseContext:       func(net.Listener) context.Context { return ctx },
		MaxHeaderBytes:    maxHeaderBytes,
		ReadHeaderTimeout: headerTimeout,
		IdleTimeout:       idleTimeout,
		ErrorLog:          silent(),
	}
	_ = server.Serve(listener) // it always ends with the listener's error
}

// A singleListener gives one connection, and then fails once the server has closed it.
type singleListener struct {
	net.Conn
	accepted bool
	closed   chan struct{}
}

func (l *singleListener) Accept() (net.Conn, error) {
	if !l.accepted {
		l.accepted = true
		return l.Conn, nil
	}
	<-l.closed
	return nil, net.ErrClosed
}

func (l *singleListener) Addr() net.Addr { return l.LocalAddr() }
