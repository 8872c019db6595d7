package egress

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpproxy"
	"golang.org/x/net/idna"
	"golang.org/x/net/proxy"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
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

// maxName is the longest name that DNS carries.
const maxName = 253

// A target is a host and port in the one spelling that is judged, resolved and sent upstream.
type target struct {
	host string
	port int
}

func (t target) String() string { return net.JoinHostPort(t.host, strconv.Itoa(t.port)) }

// targetOf reads a URL's host and port. A URL with no scheme, as in CONNECT, must give the port.
func targetOf(u *url.URL) (target, error) {
	port := u.Port()
	if port == "" {
		port = map[string]string{"http": "80", "https": "443"}[u.Scheme]
	}
	number, err := strconv.ParseUint(port, 10, 16)
	host, ok := canonicalHost(u.Hostname())
	if err != nil || number == 0 || !ok {
		return target{}, errs.InvalidArgument.Errorf("%q is not a host with a port", text.Shorten(u.Host, maxName))
	}
	return target{host: host, port: int(number)}, nil
}

func canonicalHost(host string) (string, bool) {
	if addr, err := netip.ParseAddr(host); err == nil {
		return addr.Unmap().String(), addr.Zone() == ""
	}
	if strings.ContainsFunc(host, func(r rune) bool { return r > '~' }) {
		var err error
		if host, err = idna.Lookup.ToASCII(host); err != nil {
			return "", false
		}
	}
	host = strings.TrimSuffix(strings.ToLower(host), ".")
	labels := strings.Split(host, ".")
	if len(host) > maxName || slices.Contains(labels, "") || strings.Trim(host, "abcdefghijklmnopqrstuvwxyz0123456789-_.") != "" {
		return "", false
	}
	last := labels[len(labels)-1]
	digits, isHex := strings.CutPrefix(last, "0x")
	if strings.Trim(last, "0123456789") == "" || (isHex && strings.Trim(digits, "0123456789abcdef") == "") {
		return looseIPv4(labels)
	}
	return host, true
}

// looseIPv4 reads the spellings that C libraries accept, such as 127.1, 0177.0.0.1 and 0x7f000001.
// Left as names they would miss the rules for their address, and an upstream proxy might still dial it.
func looseIPv4(parts []string) (string, bool) {
	if len(parts) > 4 {
		return "", false
	}
	var value uint32
	for i, part := range parts {
		bits, shift := 8, 24-8*i
		if i == len(parts)-1 {
			bits, shift = 32-8*i, 0
		}
		n, err := strconv.ParseUint(part, 0, bits)
		if err != nil {
			return "", false
		}
		value |= uint32(n) << shift
	}
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, value))).String(), true
}

// fixedAddresses returns the target's addresses if it takes no lookup to know them.
func (t target) fixedAddresses() []netip.Addr {
	if addr, err := netip.ParseAddr(t.host); err == nil {
		return []netip.Addr{addr}
	}
	if t.host == "localhost" || strings.HasSuffix(t.host, ".localhost") {
		return []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
	}
	return nil
}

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
