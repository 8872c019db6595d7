package egress

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"

	"golang.org/x/net/http/httpproxy"
	"golang.org/x/net/proxy"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// An upstream chooses the host's own proxy for a URL, or nil.
type upstream func(*url.URL) (*url.URL, error)

func newUpstream(config *httpproxy.Config) upstream {
	if config == nil {
		config = httpproxy.FromEnvironment()
		all := cmp.Or(os.Getenv("all_proxy"), os.Getenv("ALL_PROXY"))
		config.HTTPProxy, config.HTTPSProxy = cmp.Or(config.HTTPProxy, all), cmp.Or(config.HTTPSProxy, all)
	}
	return config.ProxyFunc()
}

func (u upstream) proxyFor(scheme string, to target) (*url.URL, error) {
	// To the upstream proxy, loopback would mean its own machine.
	if fixed := to.fixedAddresses(); len(fixed) > 0 && (fixed[0].IsLoopback() || fixed[0].IsUnspecified()) {
		return nil, nil
	}
	via, err := u(&url.URL{Scheme: scheme, Host: to.String()})
	if err != nil || (via != nil && !slices.Contains([]string{"http", "https", "socks5", "socks5h"}, via.Scheme)) {
		return nil, errs.Unavailable.Errorf("the host's own proxy setting cannot be used; set HTTP_PROXY and HTTPS_PROXY to an http, https or socks5 URL")
	}
	return via, nil
}

// tunnelThrough has an upstream proxy connect to the target. It gets the name, since such proxies
// filter by name and are often alone in being able to resolve it.
func tunnelThrough(ctx context.Context, via *url.URL, to target) (conn net.Conn, err error) {
	if via.Scheme == "http" || via.Scheme == "https" {
		conn, err = connectThrough(ctx, via, to)
	} else {
		conn, err = socksThrough(ctx, via, to)
	}
	if err != nil {
		return nil, errs.Unavailable.Errorf("the host's own proxy, %s: %w", via.Host, err)
	}
	return conn, nil
}

func socksThrough(ctx context.Context, via *url.URL, to target) (net.Conn, error) {
	direct := &keepingDialer{}
	socks, err := proxy.FromURL(via, direct)
	if err == nil {
		_, err = socks.(proxy.ContextDialer).DialContext(ctx, "tcp", to.String())
	}
	return direct.conn, err
}

// A keepingDialer keeps its connection, because the SOCKS library's wrapper cannot be half closed.
type keepingDialer struct {
	net.Dialer
	conn net.Conn
}

func (d *keepingDialer) DialContext(ctx context.Context, network, address string) (_ net.Conn, err error) {
	d.conn, err = d.Dialer.DialContext(ctx, network, address)
	return d.conn, err
}

func connectThrough(ctx context.Context, via *url.URL, to target) (net.Conn, error) {
	dial, port := (&net.Dialer{}).DialContext, "80"
	if via.Scheme == "https" {
		dial, port = (&tls.Dialer{}).DialContext, "443"
	}
	conn, err := dial(ctx, "tcp", net.JoinHostPort(via.Hostname(), cmp.Or(via.Port(), port)))
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: to.String()}, Host: to.String(), Header: http.Header{}}
	if via.User != nil {
		password, _ := via.User.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(via.User.Username()+":"+password)))
	}
	reader := bufio.NewReader(io.LimitReader(conn, maxHeaderBytes))
	if err = request.Write(conn); err == nil {
		err = readConnectResponse(reader, request)
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return withBuffered(conn, reader), nil
}

func readConnectResponse(reader *bufio.Reader, request *http.Request) error {
	response, err := http.ReadResponse(reader, request) //nolint:bodyclose // what follows the header is the tunnel
	if err != nil {
		return err
	}
	if response.StatusCode/100 != 2 {
		return fmt.Errorf("it answered %s", text.Line(text.Shorten(response.Status, maxName)))
	}
	return nil
}
