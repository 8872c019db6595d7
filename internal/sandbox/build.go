package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// undoWithin bounds the removal of an environment that could not be finished.
const undoWithin = 2 * time.Minute

// build makes an environment and fills it; see [Box.SetUp] for the rest. If that fails, nothing new is left. The lock is held.
func (m *Manager) build(ctx context.Context, o order, e entry) (*Conn, error) {
	thread := m.history(e.identity)
	history, err := thread.Recent(ctx, 1)
	if err != nil {
		return nil, err
	}
	now := m.options.Now()
	e.Phase, e.CreatedAt, e.UsedAt, e.Home, e.DeleteWhenUnused, e.Build = making, now, now, "", false, rand.Text()
	e.Setup = ""
	if len(o.cfg.Config.Workspace.Setup) > 0 {
		e.Setup = setupPending
	}
	if err := m.reserve(ctx, o.cfg, e); err != nil {
		return nil, err
	}
	b := builder{Manager: m, order: o, entry: e, new: len(history) == 0}
	running, stop := m.untilHalted(ctx, e.identity)
	err = b.run(running)
	cause := context.Cause(running)
	if stop(); err == nil {
		b.conn.built = b.entry.Setup == ""
		return b.conn, nil
	}
	if cause != nil {
		err = cause
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoWithin)
	defer cancel()
	if errUndo := b.undo(ctx); errUndo != nil {
		m.options.Log.Warn("could not remove an unfinished sandbox; clean-up will", "sandbox", e.Name, "error", errUndo)
	}
	if cause == nil {
		m.runHook(ctx, o.cfg, o.cfg.Config.Hooks.OnError, event{Type: "error", Sandbox: e.Name, Key: e.Key, Error: maskSecrets(o.cfg, err.Error())})
	}
	return nil, err
}

type builder struct {
	*Manager
	order   order
	entry   entry
	new     bool // the sandbox had no history
	created bool // this made the environment
	conn    *Conn
}

func (b *builder) run(ctx context.Context) error {
	p, err := b.provider(b.entry.Engine)
	if err != nil {
		return err
	}
	if b.order.fork != nil {
		if err := b.order.fork(ctx); err != nil {
			return err
		}
	}
	if err := b.createView(ctx, b.order.cfg, &b.entry); err != nil {
		return err
	}
	b.entry.Protected = protections(b.order.cfg, b.entry.Bind)
	err = p.Create(ctx, b.entry.spec(ctx))
	if errors.Is(err, errs.Conflict) {
		// An environment with no record holds the only copy of its work, unless there is a history.
		if b.new && b.order.fork == nil {
			setup := b.entry.Setup
			if err = b.adopt(ctx); !errors.Is(err, errVanished) {
				return err
			}
			b.entry.Phase, b.entry.Setup = making, setup
			if err := b.put(ctx, b.entry); err != nil {
				return err
			}
		}
		if err = p.Destroy(ctx, b.entry.Key); err == nil {
			err = p.Create(ctx, b.entry.spec(ctx))
		}
	}
	if err != nil {
		return err
	}
	b.created = true
	if err := b.fill(ctx, p); err != nil {
		return err
	}
	if err := errors.Join(b.furnish(ctx, b.conn, &b.entry), b.attach(ctx, b.conn)); err != nil {
		return err
	}
	if b.entry.Setup == "" {
		if err := b.restoreHome(ctx, b.conn, b.entry); err != nil {
			return err
		}
	}
	return b.finish(ctx)
}

func (b *builder) finish(ctx context.Context) error {
	b.entry.Phase = ready
	if err := b.put(ctx, b.entry); err != nil {
		return err
	}
	return b.admit(ctx, b.conn)
}

// adopt takes over an environment that had no record.
func (b *builder) adopt(ctx context.Context) (err error) {
	b.entry.Build, b.entry.Setup = "", ""
	// This also records it as ready, so that it is not taken for half made if this process dies.
	if found, err := b.find(ctx, b.order.cfg, b.entry.identity); err == nil && found.Key == b.entry.Key {
		if kept, err := b.define(ctx, b.order.cfg, *found); err == nil && kept.Key == found.Key && kept.Engine == b.entry.Engine {
			b.entry = kept
		}
	}
	if b.conn, err = b.connect(ctx, b.order.cfg, b.entry); err != nil {
		return err
	}
	if err := b.conn.Workspace.Adopt(ctx); err != nil {
		return err
	}
	if err := b.attach(ctx, b.conn); err != nil {
		return err
	}
	return b.finish(ctx)
}

func (b *builder) fill(ctx context.Context, p provider.Provider) (err error) {
	cfg := b.order.cfg
	if b.entry.Bind != "" {
		if b.conn, err = b.connect(ctx, cfg, b.entry); err != nil {
			return err
		}
		return b.conn.Workspace.Adopt(ctx)
	}
	var clone, notice string
	defer func() { _ = os.RemoveAll(clone) }() // Clean-up takes what is left.
	seed, err := b.history(b.entry.identity).Seed(ctx, workspace.SeedOptions{
		Template: b.order.template, Rules: b.entry.rules(), Progress: progressOf(ctx),
		Source: func(ctx context.Context) (_ *workspace.Project, err error) {
			switch {
			case cfg.Config.Workspace.Source.Git != "":
				clone, err = cloneSource(ctx, cfg)
			case b.entry.Tenant == "" || cfg.SourceNamed():
				return b.Project(cfg), nil
			case !gitrepo.IsRepository(cfg.Places.Project):
				notice = "The sandbox starts empty: the server's folder is not a git repository, and its operator has set no workspace.source."
				return nil, nil
			default: // What is not committed in a server's folder is its operator's own.
				clone, err = cloneInto(ctx, cfg, func(dir string) error { return gitrepo.CloneHead(ctx, cfg.Places.Project, dir) })
			}
			return workspace.NewProject(clone, "", b.options.Store.Records()), err
		},
	})
	if err != nil {
		return err
	}
	defer seed.Close()
	onHost := b.properties(b.entry).OnHost
	if onHost {
		folder, state := p.Folders(b.entry.Key)
		if err := seed.FillFolder(ctx, folder, state); err != nil {
			return err
		}
	}
	if b.conn, err = b.connect(ctx, cfg, b.entry); err != nil {
		return err
	}
	b.conn.notify(notice)
	if b.conn.notify(seed.Notices()...); onHost {
		return nil
	}
	return seed.Send(ctx, b.conn.Session)
}

func clonesFolder(cfg *config.Loaded) string { return filepath.Join(cfg.Places.StateDir, "clones") }

// cloneSource clones on the host, so that the token never enters a sandbox.
func cloneSource(ctx context.Context, cfg *config.Loaded) (string, error) {
	source := cfg.Config.Workspace.Source
	token, err := source.Token.Resolve()
	if err != nil {
		return "", err
	}
	return cloneInto(ctx, cfg, func(dir string) error {
		return gitrepo.Clone(ctx, gitrepo.Source{URL: source.Git, Ref: source.Ref, Depth: source.Depth, Token: token}, dir)
	})
}

// cloneInto gives clone a new folder, which it returns even if that fails.
func cloneInto(ctx context.Context, cfg *config.Loaded, clone func(dir string) error) (string, error) {
	if err := os.MkdirAll(clonesFolder(cfg), 0o700); err != nil {
		return "", err
	}
	dir, err := os.MkdirTemp(clonesFolder(cfg), "")
	if err != nil {
		return "", err
	}
	progressOf(ctx)("cloning the source", 0, 0)
	return dir, clone(dir)
}

func (b *builder) undo(ctx context.Context) error {
	if b.conn != nil {
		b.conn.close()
	}
	if b.created {
		if err := b.deleteEnvironment(ctx, b.entry); err != nil {
			return err
		}
	}
	if !b.new {
		b.entry.Phase = dormant
		return b.put(ctx, b.entry)
	}
	b.options.Observer.Removed(ctx, b.entry.info())
	return b.forget(ctx, b.order.cfg, b.entry)
}
