// Package review serves the review page: sandboxes, their timelines and diffs, and the approvals that wait.
//
// It listens on the loopback alone. It answers no request under another host name or from another origin, which a
// preview's port is too, and without its token it gives only the page's scripts and styles. It sets no cookie, since
// browsers send those to every port of a host. The page loads nothing from elsewhere, and shows a sandbox's text only as
// text.
//
// Looking starts no sandbox and keeps none alive. What is applied, discarded or settled is what was shown, or nothing.
//
// The page is plain ES modules with no build step. page/js/main.js says where to read.
package review

import (
	"context"
	"crypto/rand"
	"embed"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"time"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/service/egress"
	"sandbox-mcp/internal/support/errs"
)

const readTimeout = 30 * time.Second

// Options set up the page.
type Options struct {
	Service service.Options
	Port    int    // zero picks a free one
	Tenant  string // whose sandboxes are shown; "" for the local person
	Sandbox string // the one that is shown first; if it is empty, one with unapplied work
}

// Serve runs the page until ctx ends, which is no error. Once it listens it calls ready with its address,
// which holds the token.
func Serve(ctx context.Context, options Options, ready func(url string) error) (err error) {
	reader := service.New(options.Service)
	defer func() { err = errors.Join(err, reader.Close(context.WithoutCancel(ctx), sandbox.Ending{})) }()
	loaded, err := reader.Config(service.Caller{})
	if err != nil {
		return err
	}
	operations := &api{reader: reader, options: options, project: loaded.Places.Project}
	operations.viewed.path = filepath.Join(loaded.Places.StateDir, "viewed")
	if err := operations.checkNamedSandbox(ctx); err != nil {
		return err
	}
	listener, err := egress.Listen(loaded.Places.StateDir, fmt.Sprint("127.0.0.1:", options.Port))
	if err != nil {
		return errs.Unavailable.Errorf("open the review page: %w; if the port is taken, choose another with --port", err)
	}
	defer listener.Close()

	access := guard{port: listener.Addr().(*net.TCPAddr).Port, token: rand.Text()}
	operations.away = time.AfterFunc(awayAfter, operations.leave)
	defer operations.away.Stop()
	server := &http.Server{
		Handler:     access.protect(operations.routes()),
		BaseContext: func(net.Listener) context.Context { return ctx },
		ReadTimeout: readTimeout,
		ErrorLog:    slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
	}
	if err := ready(access.url()); err != nil {
		return err
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
		defer func() { <-failed }()
	}
	// Shutdown would wait for the spare connections that a browser opens and never uses.
	operations.finish()
	return errors.Join(err, server.Close())
}

// A guard lets through only the requests of the page itself, or of a program that was given its address.
type guard struct {
	port  int
	token string
}

func (g guard) url() string { return fmt.Sprintf("http://127.0.0.1:%d/?token=%s", g.port, g.token) }

func (g guard) protect(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		header := w.Header()
		header.Set("Content-Security-Policy", contentPolicy)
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
		case strings.HasPrefix(r.URL.Path, staticFiles):
			http.FileServerFS(page).ServeHTTP(w, r)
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

// contentPolicy lets the page load only its own files, be framed nowhere, and turn no string into markup. An image is
// always a data: address in an img element, where it can run no script. The one policy for trusted types starts the worker
// that colours code.
const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types highlighter"

//go:embed page
var page embed.FS

// staticFiles is where the page's scripts and styles are served. They are the same for everyone, and a browser sends
// no token for them.
const staticFiles = "/page/"

func serveDocument(w http.ResponseWriter, r *http.Request) {
	http.ServeFileFS(w, r, page, "page/index.html")
}
