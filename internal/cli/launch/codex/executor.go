package codex

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"net/http"
	"path/filepath"
	"slices"
	"sync"

	"github.com/gorilla/websocket"

	"sandbox-mcp/internal/cli/launch"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/service"
)

// An executor is the exec-server of one launch.
type executor struct {
	*launch.Launch
	// token ends the server's URL. It is not the launch's secret, since Codex quotes the URL in errors that a model sees.
	token string
	// source is the host's folder that the workspace is a copy of, and start is the one where commands start.
	source, start string

	servers  mcpServers
	recorder *recorder

	connected     chan struct{} // closed once Codex has connected
	markConnected func()

	mu      sync.Mutex
	notices []string // for the output of the next command, since a file operation's answer has no room for them
}

func newExecutor(l *launch.Launch, servers mcpServers) (*executor, error) {
	loaded, err := l.Service.Config(l.Caller)
	if err != nil {
		return nil, err
	}
	e := &executor{Launch: l, token: rand.Text(), servers: servers, connected: make(chan struct{})}
	e.source = cmp.Or(loaded.Config.Workspace.Source.Path, l.Places.Project)
	e.start = e.source
	if e.source == l.Places.Project {
		e.start = filepath.Join(e.source, l.Places.Start)
	}
	e.markConnected = sync.OnceFunc(func() { close(e.connected) })
	e.recorder = newRecorder(l, e.keep)
	return e, nil
}

// ServeHTTP serves one connection of Codex's. The commands that it started end with it.
func (e *executor) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if subtle.ConstantTimeCompare([]byte(r.PathValue("token")), []byte(e.token)) != 1 {
		http.Error(w, "this needs the launch's secret", http.StatusForbidden)
		return
	}
	socket, err := new(websocket.Upgrader).Upgrade(w, r, nil)
	if err != nil {
		return // Upgrade has answered.
	}
	e.Go(func(ctx context.Context) {
		c := &connection{executor: e, socket: socket, processes: map[string]*process{}}
		c.serve(ctx)
		e.recorder.flush(context.WithoutCancel(ctx))
		for _, notice := range e.takeNotices() {
			e.Log.Warn("Codex exited before it was told this", "notice", notice)
		}
	})
}

// inSandbox returns the service's name for a path of Codex's. One in the project becomes relative, so that it is right
// wherever the provider has put the workspace, and reads like those of our own tools.
func (e *executor) inSandbox(path fileURL) string {
	name := string(path)
	if tree.Within(name, e.source) {
		relative, _ := filepath.Rel(e.start, name) // two absolute paths always have one
		if relative[0] == '~' {
			return "./" + relative
		}
		return relative
	}
	return name
}

// keep holds notices until a command's output can carry them.
func (e *executor) keep(notes service.Notes) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, notice := range notes.Notices {
		if !slices.Contains(e.notices, notice) {
			e.notices = append(e.notices, notice)
		}
	}
}

func (e *executor) takeNotices() []string {
	e.mu.Lock()
	defer e.mu.Unlock()
	notices := e.notices
	e.notices = nil
	return notices
}
