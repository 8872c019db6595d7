package preview

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"sandbox-mcp/internal/service/auth"
)

// CookiePrefix starts the names of this program's own cookies. Browsers send a host's cookies to all
// its ports, so a preview neither shows these to the sandbox nor lets it set them.
const CookiePrefix = "sandbox-mcp"

const maxResponseHeader = 1 << 20

// Handler is a preview for a server to mount on an origin of its own. That server must authenticate
// requests, check their Host and Origin, and remove its own credentials. TCP and VNC are carried over a WebSocket.
func Handler(target Target) (http.Handler, error) {
	if err := target.Check(); err != nil {
		return nil, err
	}
	if target.Protocol == HTTP {
		return proxy(target, true), nil
	}
	return tunnel(target), nil
}

func silent() *log.Logger { return log.New(io.Discard, "", 0) }

func innerHost(port int) string { return "localhost:" + strconv.Itoa(port) }

// transport keeps no idle connection, so it needs no closing, and never meets a server that has restarted.
func transport(dial Dial, port int) *http.Transport {
	return &http.Transport{
		DialContext:            func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx, port) },
		DisableKeepAlives:      true,
		DisableCompression:     true,
		MaxResponseHeaderBytes: maxResponseHeader,
	}
}

func proxy(target Target, cookies bool) http.Handler {
	inner := innerHost(target.Port)
	reverse := &httputil.ReverseProxy{
		Transport:     transport(target.Dial, target.Port),
		FlushInterval: -1,
		ErrorLog:      silent(),
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = "http", inner, r.In.URL.RawQuery
			dropOwnCookies(r.Out.Header)
			if !cookies {
				r.Out.Header.Del("Cookie")
			}
			if !isLoopback(r.In.Host) {
				speakAsLocalhost(r, inner)
			}
		},
		ModifyResponse: func(response *http.Response) error {
			response.Header["Set-Cookie"] = slices.DeleteFunc(response.Header["Set-Cookie"], isOwnCookie)
			if !cookies {
				response.Header.Del("Set-Cookie")
			}
			keepRedirectHere(response.Header, target.Port)
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			http.Error(w, err.Error(), http.StatusBadGateway)
		},
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex() // The answer may begin before the request's end.
		reverse.ServeHTTP(w, r)
	})
}

// speakAsLocalhost suits development servers, which refuse every other name.
func speakAsLocalhost(r *httputil.ProxyRequest, inner string) {
	r.SetXForwarded()
	r.Out.Host = inner
	if origin, err := url.Parse(r.In.Header.Get("Origin")); err == nil && origin.Host == r.In.Host {
		r.Out.Header.Set("Origin", "http://"+inner)
	}
}

// keepRedirectHere rewrites a redirect to the port's address inside, which may be another program's outside.
func keepRedirectHere(header http.Header, port int) {
	to, err := url.Parse(header.Get("Location"))
	if err != nil || to.Scheme != "http" || to.Port() != strconv.Itoa(port) || strings.HasPrefix(to.Path, "//") {
		return
	}
	if slices.Contains([]string{"localhost", "127.0.0.1", "::1", "0.0.0.0"}, to.Hostname()) {
		to.Scheme, to.Host, to.User = "", "", nil
		header.Set("Location", "/"+strings.TrimPrefix(to.String(), "/"))
	}
}

// isOwnCookie also sees through an empty name, whose value a browser sends back as the whole cookie.
func isOwnCookie(cookie string) bool {
	return strings.HasPrefix(strings.TrimPrefix(strings.TrimLeft(cookie, " \t="), "__Host-"), CookiePrefix)
}

func dropOwnCookies(header http.Header) {
	cookies := strings.Split(strings.Join(header.Values("Cookie"), "; "), ";")
	header.Del("Cookie")
	if kept := strings.TrimSpace(strings.Join(slices.DeleteFunc(cookies, isOwnCookie), ";")); kept != "" {
		header.Set("Cookie", kept)
	}
}

// refusal says why a request may come from another site's page, or returns "". Other loopback
// origins pass, since a front end on one port calls its API on another.
func refusal(r *http.Request) string {
	if !isLoopback(r.Host) {
		return "This preview answers only to localhost and 127.0.0.1."
	}
	const foreign = "This preview refuses requests from other sites. Open its URL directly, or from a page on localhost."
	if page := r.Header.Get("Origin"); page != "" {
		if !isLoopbackURL(page) {
			return foreign
		}
		return ""
	}
	// Scripts, images and frames are fetched without an Origin. Following a link is fine.
	followsLink := r.Method == http.MethodGet && r.Header.Get("Sec-Fetch-Dest") == "document"
	if r.Header.Get("Sec-Fetch-Site") == "cross-site" && !followsLink && !isLoopbackURL(r.Referer()) {
		return foreign
	}
	return ""
}

func isLoopbackURL(address string) bool {
	parsed, err := url.Parse(address)
	return err == nil && isLoopback(parsed.Host)
}

// isLoopback also takes the names below localhost, which browsers keep on this machine.
func isLoopback(host string) bool {
	name := auth.HostName(host)
	return auth.IsLoopback(name) || strings.HasSuffix(name, ".localhost")
}

// ownName is the same for all ports of a sandbox, so that a front end and its API share their cookies.
func ownName(sandbox string) string {
	sum := sha256.Sum256([]byte(sandbox))
	return fmt.Sprintf("sandbox-%x.localhost", sum[:4])
}

// underOwnName keeps a sandbox from the cookies of the user's other local applications, which a browser
// shares between all ports of a host. It sends a browser to a name of the sandbox's own, and passes
// no cookie of a browser's under any other. Other clients may be unable to resolve that name, and stay.
func underOwnName(target Target) http.Handler {
	name, withCookies, withoutCookies := ownName(target.Sandbox), proxy(target, true), proxy(target, false)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		host, destination := auth.HostName(r.Host), r.Header.Get("Sec-Fetch-Dest")
		// Not every browser sends Sec-Fetch-Dest with a WebSocket.
		browser := destination != "" || r.Header.Get("Origin") != "" && strings.HasPrefix(r.UserAgent(), "Mozilla/")
		// Safari leaves names below localhost to the system, which may not know them.
		safari := strings.Contains(r.UserAgent(), "Safari/") && !strings.Contains(r.UserAgent(), "Chrome/")
		switch {
		case !browser || host == name || strings.HasSuffix(host, "."+name):
			withCookies.ServeHTTP(w, r)
		case destination != "document" || r.Method != http.MethodGet || safari:
			withoutCookies.ServeHTTP(w, r)
		default:
			to := name
			if subdomain, ok := strings.CutSuffix(host, ".localhost"); ok {
				to = subdomain + "." + name
			}
			if _, port, err := net.SplitHostPort(r.Host); err == nil {
				to = net.JoinHostPort(to, port)
			}
			http.Redirect(w, r, "http://"+to+r.URL.RequestURI(), http.StatusTemporaryRedirect)
		}
	})
}
