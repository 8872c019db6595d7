package sandbox

import (
	"bytes"
	"context"
	"encoding/json"
	"log/slog"
	"os"
	"syscall"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/config/secrets"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/hostcmd"
	"sandbox-mcp/internal/support/text"
)

const (
	// hookVariable is set for a hook. The command line runs no hooks under it, or they could call each other for ever.
	hookVariable = "SANDBOX_MCP_IN_HOOK"
	// maxHookOutput is how much of a failed hook's output is logged.
	maxHookOutput = 1000
	// maxSecret is how much more is kept, so that a secret which crosses the cut is still masked.
	maxSecret = 128 << 10
	// flushTimeout is how long the end of a run waits for the hooks of its last file events.
	flushTimeout = 10 * time.Second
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

// hooks runs the user's programs for the events in a sandbox's life.
type hooks struct {
	secrets *secrets.List
	tasks   *tasks
	now     func() time.Time
	log     *slog.Logger
}

func (h hooks) onReady(ctx context.Context, cfg *config.Loaded, r record) {
	h.run(ctx, cfg, cfg.Config.Hooks.OnReady, event{Type: "ready", Sandbox: r.Name, Key: r.Key})
}

// onError also masks envSecrets, which are those of the sandbox's .env files.
func (h hooks) onError(ctx context.Context, cfg *config.Loaded, r record, err error, envSecrets ...string) {
	masker := h.secrets.ForHost(cfg)
	if !cfg.Config.Workspace.ShowEnvSecrets {
		masker = masker.With(envSecrets...)
	}
	h.run(ctx, cfg, cfg.Config.Hooks.OnError, event{Type: "error", Sandbox: r.Name, Key: r.Key, Error: masker.MaskCut(err.Error())})
}

// onDestroy tells of an environment that was deleted. R is the record from before that.
func (h hooks) onDestroy(ctx context.Context, cfg *config.Loaded, r record) {
	// Clean-up reaches other projects too, and these are not their hooks.
	if r.Scope == Scope(cfg) && r.Phase != evicted {
		h.run(ctx, cfg, cfg.Config.Hooks.OnDestroy, event{Type: "destroy", Sandbox: r.Name, Key: r.Key})
	}
}

// run runs a hook on the host, if it is set. One that fails or hangs is logged and breaks nothing.
func (h hooks) run(ctx context.Context, cfg *config.Loaded, command []string, e event) {
	if len(command) == 0 || os.Getenv(hookVariable) != "" {
		return
	}
	if e.Time.IsZero() {
		e.Time = h.now()
	}
	if timeout := cfg.Config.Hooks.Timeout; timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	input, _ := json.Marshal(e) // It holds nothing that could fail.
	output := text.HeadWriter{Limit: maxHookOutput + maxSecret}
	cmd := hostcmd.New(ctx, syscall.SIGKILL, command)
	cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr = cfg.Places.Project, bytes.NewReader(append(input, '\n')), &output, &output
	cmd.Env = append(cmd.Environ(), hookVariable+"=1")
	err := cfg.CheckCommand(command)
	if err == nil {
		err = cmd.Run()
	}
	if err != nil {
		h.log.Warn("a hook failed", "hook", command[0], "event", e.Type, "sandbox", e.Sandbox, "error", err, "output", text.Head(h.secrets.ForHost(cfg).Mask(output.String()), maxHookOutput))
	}
}

// A fileWatch is the subscription that feeds the hooks for file events.
type fileWatch struct {
	stream *wire.Stream
	cancel context.CancelFunc
	done   chan struct{}
}

// watchFiles subscribes once the configuration has hooks for file events. It returns when watching has begun.
func (h hooks) watchFiles(ctx context.Context, conn *Conn) error {
	c := &conn.Config().Config
	wanted := c.Workspace.FileEvents && len(c.Hooks.OnFile)+len(c.Hooks.OnFileCreate)+len(c.Hooks.OnFileChange)+len(c.Hooks.OnFileDelete) > 0
	conn.mu.Lock()
	watching := conn.fileWatch != nil
	conn.mu.Unlock()
	if watching || !wanted {
		return nil
	}
	// The stream outlasts ctx, but only once it is open.
	life, cancel := context.WithCancel(h.tasks.life)
	defer context.AfterFunc(ctx, cancel)()
	stream, err := wire.Watch.Open(life, conn.Session, wire.WatchRequest{Hooks: true, Ignore: conn.Ignore(), Exclude: conn.Config().Excluded()})
	if err == nil {
		err = stream.Recv(&wire.Events{})
	}
	watch := &fileWatch{stream, cancel, make(chan struct{})}
	if err == nil {
		_, err = h.tasks.start(life, func(context.Context) {
			defer close(watch.done)
			defer cancel()
			for life.Err() == nil {
				var batch wire.Events
				if stream.Recv(&batch) != nil {
					return
				}
				h.deliver(life, conn, batch)
			}
		})
	}
	if err != nil {
		cancel()
		return err
	}
	conn.mu.Lock()
	defer conn.mu.Unlock()
	conn.fileWatch = watch
	return nil
}

func (h hooks) deliver(ctx context.Context, conn *Conn, batch wire.Events) {
	if batch.Missed {
		h.log.Warn("the hooks are too slow, so file events were dropped", "sandbox", conn.Name)
	}
	for _, e := range batch.Events {
		cfg := conn.Config()
		commands := cfg.Config.Hooks
		specific, known := map[string][]string{"create": commands.OnFileCreate, "change": commands.OnFileChange, "delete": commands.OnFileDelete}[e.Type]
		if !known || !tree.ValidPath(e.Path) || !cfg.Config.Workspace.FileEvents || ctx.Err() != nil {
			continue
		}
		for _, command := range [][]string{commands.OnFile, specific} {
			h.run(ctx, cfg, command, event{Type: e.Type, Path: e.Path, Sandbox: conn.Name, Time: e.Time})
		}
	}
}

// flushFileHooks delivers the last file events, and stops watching.
func (c *Conn) flushFileHooks() {
	c.mu.Lock()
	watch := c.fileWatch
	c.mu.Unlock()
	if watch == nil {
		return
	}
	_ = watch.stream.CloseWrite() // If the stream is broken it has ended already.
	select {
	case <-watch.done:
	case <-time.After(flushTimeout):
		watch.cancel()
	}
}
