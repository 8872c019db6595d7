// Package gitserver answers a sandbox's git in place of the project's remotes, over git's HTTP protocol.
//
// It contacts a remote only inside a call of its [Gate], and only through a [gitrepo.Mirror]. A mirror lasts as long as
// the connection of one git command, so nothing piles up on the host. Every failure reaches git as a message that it shows.
package gitserver

import (
	"compress/gzip"
	"context"
	"crypto/subtle"
	"io"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/net/netutil"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/gitrepo"
)

const (
	// maxConnections bounds the mirrors and git processes of one sandbox. More wait their turn.
	maxConnections = 16
	maxHeaders     = 64 << 10
	headerTimeout  = 30 * time.Second
	idleTimeout    = 2 * time.Minute

	uploadPack  = "git-upload-pack"
	receivePack = "git-receive-pack"
)

// A Request is who asks for what.
type Request struct {
	Remote gitrepo.Remote
	Push   bool   // it is part of a push
	From   string // the address of the sandbox's git
}

// A Gate decides what may be done with a remote, and records it.
type Gate interface {
	// Turn waits until the sandbox may have one more request at work, and returns the context for that.
	Turn(ctx context.Context) (_ context.Context, release func(), _ error)
	// Read runs something that only reads from the remote, if that is allowed. What describes it, as in "fetch from".
	Read(ctx context.Context, request Request, what string, run func() error) error
	// Push runs an examined push, if that is approved.
	Push(ctx context.Context, request Request, push *gitrepo.Push, run func() (gitrepo.Pushed, error)) (gitrepo.Pushed, error)
}

// A Server serves one sandbox.
type Server struct {
	Remotes func() gitrepo.Remotes
	Key     string // what each request must have in [gitrepo.RemoteKeyHeader]
	Gate    Gate
	Log     *slog.Logger
}

// A connection keeps the mirror between the requests of one git command. A request that comes on a new connection gets
// a new mirror, which only costs time.
type connection struct {
	mirror *gitrepo.Mirror
	opened [3]string // the service, name and URL that the mirror is for
}

func (c *connection) close() {
	if c.mirror != nil {
		c.mirror.Close()
		c.mirror = nil
	}
}

type connectionKey struct{}

// Serve answers until the listener fails. It then ends every request, and deletes their mirrors.
func (s *Server) Serve(listener net.Listener) error {
	ctx, cancel := context.WithCancel(context.Background())
	var open sync.WaitGroup
	var connections sync.Map
	server := &http.Server{
		Handler: s, BaseContext: func(net.Listener) context.Context { return ctx },
		ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaders,
		ErrorLog: slog.NewLogLogger(s.Log.Handler(), slog.LevelDebug),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			c := &connection{}
			open.Add(1)
			connections.Store(conn, c)
			return context.WithValue(ctx, connectionKey{}, c)
		},
		ConnState: func(conn net.Conn, state http.ConnState) {
			if state == http.StateClosed {
				c, _ := connections.LoadAndDelete(conn)
				c.(*connection).close()
				open.Done()
			}
		},
	}
	err := server.Serve(netutil.LimitListener(listener, maxConnections))
	cancel()
	_ = server.Close() // It can only repeat the listener's error.
	open.Wait()
	return err
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	service, kind := r.URL.Path[min(1, len(r.URL.Path)):], "result"
	if r.URL.Path == "/info/refs" {
		service, kind = r.URL.Query().Get("service"), "advertisement"
	}
	if subtle.ConstantTimeCompare([]byte(r.Header.Get(gitrepo.RemoteKeyHeader)), []byte(s.Key)) != 1 || service != uploadPack && service != receivePack {
		http.Error(w, "This port serves only the sandbox's own git fetch and git push.", http.StatusForbidden)
		return
	}
	w.Header().Set("Content-Type", "application/x-"+service+"-"+kind)
	if err := s.answer(w, r, service, kind == "advertisement"); err != nil {
		writePacket(w, "ERR "+err.Error())
	}
}

func (s *Server) answer(w io.Writer, r *http.Request, service string, advertise bool) (err error) {
	ctx, release, err := s.Gate.Turn(r.Context())
	if err != nil {
		return err
	}
	defer release()
	c := ctx.Value(connectionKey{}).(*connection)
	name, address := r.Header.Get(gitrepo.RemoteNameHeader), r.Header.Get(gitrepo.RemoteURLHeader)
	if wanted := [3]string{service, name, address}; c.mirror == nil || c.opened != wanted {
		c.close()
		remote, err := s.Remotes().Find(ctx, name, address, service == receivePack)
		if err == nil && remote.NeedsCopy() {
			err = s.Gate.Read(ctx, Request{remote, service == receivePack, r.RemoteAddr}, "copy", func() error { return remote.MakeCopy(ctx) })
		}
		if err != nil {
			return err
		}
		if c.mirror, err = gitrepo.OpenMirror(ctx, remote); err != nil {
			return err
		}
		c.opened = wanted
	}
	body := io.Reader(r.Body)
	if r.Header.Get("Content-Encoding") == "gzip" {
		if body, err = gzip.NewReader(body); err != nil {
			return err
		}
	}
	e := exchange{Request{c.mirror.Remote, service == receivePack, r.RemoteAddr}, s.Gate, c.mirror, w}
	switch {
	case e.Push && advertise:
		return e.advertiseForPush(ctx)
	case e.Push:
		defer c.close() // One push's objects must not add to another's.
		return e.receive(ctx, body)
	case r.Header.Get("Git-Protocol") != "version=2":
		return errs.InvalidArgument.Errorf("a fetch from the sandbox needs git's protocol.version 2")
	case advertise:
		writePackets(w, "version 2\n", "ls-refs\n", "fetch=shallow filter\n", "object-format="+c.mirror.Format+"\n")
		return nil
	default:
		return e.upload(ctx, body)
	}
}

// An exchange is one request and its answer.
type exchange struct {
	Request
	gate   Gate
	mirror *gitrepo.Mirror
	w      io.Writer
}

func (e exchange) list(ctx context.Context) (refs []gitrepo.Ref, _ error) {
	err := e.gate.Read(ctx, e.Request, "list the refs of", func() (err error) {
		refs, err = e.mirror.List(ctx)
		return err
	})
	return refs, err
}
