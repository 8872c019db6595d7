package review

import (
	"fmt"
	"net/http"
	"strings"

	"sandbox-mcp/internal/service/auth"
)

// A guard lets through only the requests of the page itself, or of a program that was given its address.
type guard struct {
	port  int
	token string
}

func (g guard) url() string { return fmt.Sprintf("http://127.0.0.1:%d/?token=%s", g.port, g.token) }

func (g guard) protect(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		header := w.Header()
		header.Set("Content-Security-Policy", strictPolicy)
		header.Set("Cache-Control", "no-store")
		header.Set("Referrer-Policy", "no-referrer")
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set("Cross-Origin-Opener-Policy", "same-origin")
		header.Set("Cross-Origin-Resource-Policy", "same-origin")
		switch {
		case !g.isOwnHost(r.Host):
			http.Error(w, "The review page answers only to 127.0.0.1 and localhost, on its own port.", http.StatusForbidden)
		case !auth.FromOrigin(r, "http://"+r.Host):
			http.Error(w, "The review page refuses requests from other pages.", http.StatusForbidden)
		case !auth.Sum(g.token).Matches(tokenOf(r)):
			header.Set("WWW-Authenticate", "Bearer")
			http.Error(w, "Open the whole address that `sandbox-mcp ui` printed. Each run has a new token.", http.StatusUnauthorized)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

// isOwnHost compares the name itself and does not resolve it, since DNS can point any name at the loopback.
func (g guard) isOwnHost(host string) bool {
	const defaultPort = 80 // browsers leave it out
	name, hasPort := strings.CutSuffix(host, fmt.Sprint(":", g.port))
	return (hasPort || g.port == defaultPort) && (name == "127.0.0.1" || name == "localhost")
}

// tokenOf takes the token from the address only to show the page. An operation needs a header, which no
// link or form can send.
func tokenOf(r *http.Request) string {
	if token := auth.Bearer(r); token != "" {
		return token
	}
	if r.URL.Path == "/" {
		return r.URL.Query().Get("token")
	}
	return ""
}
