package preview

import (
	"crypto/sha256"
	"fmt"
	"net"
	"net/http"
	"strings"

	"sandbox-mcp/internal/service/auth"
)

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
