// Package review serves the review page: sandboxes, their timelines and diffs, and the approvals that wait.
//
// It listens on the loopback alone, and answers no request without its token, under another host name,
// or from another origin, which a preview's port is too. It sets no cookie, since browsers send those to
// every port of a host. The page loads nothing and shows a sandbox's text only as text.
//
// Looking starts no sandbox and keeps none alive. An apply writes the diff that was shown, or nothing.
package review

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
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
	listener, err := egress.Listen(loaded.Places.StateDir, fmt.Sprint("127.0.0.1:", options.Port))
	if err != nil {
		return errs.Unavailable.Errorf("open the review page: %w; if the port is taken, choose another with --port", err)
	}
	defer listener.Close()

	access := guard{port: listener.Addr().(*net.TCPAddr).Port, token: rand.Text()}
	operations := &api{reader: reader, options: options, project: loaded.Places.Project}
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
