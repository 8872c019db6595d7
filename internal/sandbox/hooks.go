package sandbox

import (
	"bytes"
	"context"
	"encoding/json"
	"os"
	"syscall"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/hostcmd"
	"sandbox-mcp/internal/support/text"
)

const (
	// hookVariable is set for a hook. The command line runs no hooks under it, or they could call each other for ever.
	hookVariable = "SANDBOX_MCP_IN_HOOK"
	// hookOutput is how much of a failed hook's output is logged.
	hookOutput = 1000
	// maxSecret is how much more is kept, so that a secret which crosses the cut is still masked.
	maxSecret = 128 << 10
	// flushWithin is how long the end of a run waits for the hooks of its last file events.
	flushWithin = 10 * time.Second
)

// An event is what a hook reads on its standard input.
type event struct {
	Type    string    `json:"type"`
	Path    string    `json:"path,omitempty"`
	Sandbox string    `json:"sandbox"`
	Key     string    `json:"key,omitempty"`
	Error   string    `json:"error,omitempty"`
	Time    time.Time `json:"time"`
}

// runHook runs a hook on the host, if it is set. One that fails or hangs is logged and breaks nothing.
func (m *Manager) runHook(ctx context.Context, cfg *config.Loaded, command []string, e event) {
	if len(command) == 0 || os.Getenv(hookVariable) != "" {
		return
	}
	if e.Time.IsZero() {
		e.Time = m.options.Now()
	}
	if timeout := cfg.Config.Hooks.Timeout; timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	input, _ := json.Marshal(e) // It holds nothing that could fail.
	output := text.HeadWriter{Limit: hookOutput + maxSecret}
	cmd := hostcmd.New(ctx, syscall.SIGKILL, command)
	cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr = cfg.Places.Project, bytes.NewReader(append(input, '\n')), &output, &output
	cmd.Env = append(cmd.Environ(), hookVariable+"=1")
	err := cfg.CheckCommand(command)
	if err == nil {
		err = cmd.Run()
	}
	if err != nil {
		m.options.Log.Warn("a hook failed", "hook", command[0], "event", e.Type, "sandbox", e.Sandbox, "error", err, "output", text.Head(maskSecrets(cfg, output.String()), hookOutput))
	}
}

func maskSecrets(cfg *config.Loaded, s string) string {
	return text.NewMasker(cfg.Config.HostValuesToMask()...).Mask(s)
}

// fileHooks is the subscription that feeds the hooks for file events.
type fileHooks struct {
	stream *wire.Stream
	cancel context.CancelFunc
	done   chan struct{}
}

// watchForHooks subscribes once the configuration has such hooks. It returns when watching has begun.
func (m *Manager) watchForHooks(ctx context.Context, conn *Conn) error {
	c := &conn.Config().Config
	conn.mu.Lock()
	watching := conn.hooks != nil
	conn.mu.Unlock()
	if h := c.Hooks; watching || !c.Workspace.FileEvents || len(h.OnFile)+len(h.OnFileCreate)+len(h.OnFileChange)+len(h.OnFileDelete) == 0 {
		return nil
	}
	life, cancel := context.WithCancel(m.life)
	defer context.AfterFunc(ctx, cancel)()
	stream, err := wire.Watch.Open(life, conn.Session, wire.WatchRequest{Hooks: true, Ignore: conn.Ignore(), Exclude: c.Workspace.Exclude})
	if err == nil {
		err = stream.Recv(&wire.Events{})
	}
	if err != nil {
		cancel()
		return err
	}
	hooks := &fileHooks{stream, cancel, make(chan struct{})}
	conn.mu.Lock()
	conn.hooks = hooks
	conn.mu.Unlock()
	m.tasks.Go(func() {
		defer close(hooks.done)
		defer cancel()
		for life.Err() == nil {
			var batch wire.Events
			if stream.Recv(&batch) != nil {
				return
			}
			m.deliver(life, conn, batch)
		}
	})
	return nil
}

func (m *Manager) deliver(ctx context.Context, conn *Conn, batch wire.Events) {
	if batch.Missed {
		m.options.Log.Warn("the hooks are too slow, so file events were dropped", "sandbox", conn.Name)
	}
	for _, e := range batch.Events {
		cfg := conn.Config()
		hooks := cfg.Config.Hooks
		specific, known := map[string][]string{"create": hooks.OnFileCreate, "change": hooks.OnFileChange, "delete": hooks.OnFileDelete}[e.Type]
		if !known || !tree.ValidPath(e.Path) || !cfg.Config.Workspace.FileEvents || ctx.Err() != nil {
			continue
		}
		for _, command := range [][]string{hooks.OnFile, specific} {
			m.runHook(ctx, cfg, command, event{Type: e.Type, Path: e.Path, Sandbox: conn.Name, Time: e.Time})
		}
	}
}

// flushHooks delivers the last file events, and stops watching.
func (b *Conn) flushHooks() {
	b.mu.Lock()
	hooks := b.hooks
	b.mu.Unlock()
	if hooks == nil {
		return
	}
	_ = hooks.stream.CloseWrite() // If the stream is broken it has ended already.
	select {
	case <-hooks.done:
	case <-time.After(flushWithin):
		hooks.cancel()
	}
}
