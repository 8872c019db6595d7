package service

import (
	"bytes"
	"context"
	"fmt"
	"path"
	"slices"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/config/secrets"
	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/guest/wire/content"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
)

// maxEnvFiles is how many of a sandbox's .env files are remembered for repair.
const maxEnvFiles = 256

// sandboxEnvFiles is what is known of one sandbox's ignored .env files.
type sandboxEnvFiles struct {
	values secrets.History

	lock     chan struct{} // holds a value while a call asks the sandbox and notes the answer
	files    map[string]envVersions
	recorded map[tree.Hash]bool // the versions that the [envHistory] has; nil until that is read
	last     envAnswer          // the latest; its sum is zero if the next has to be looked at even if it is the same
}

type envVersions struct {
	good envfile.File // the last that held a secret
	seen []byte
}

// An envAnswer is what a sandbox said of its .env files.
type envAnswer struct {
	sum    tree.Hash
	values []string
}

// is reports whether the files with this sum are known to be those of the answer. The zero sum is unknown.
func (a *envAnswer) is(sum tree.Hash) bool { return sum == a.sum && sum != tree.Hash{} }

func (b *backend) envFilesOf(ref sandbox.Ref) *sandboxEnvFiles {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.envFiles[ref] == nil {
		b.envFiles[ref] = &sandboxEnvFiles{lock: make(chan struct{}, 1), files: map[string]envVersions{}, last: envAnswer{sum: envfile.Sum(nil)}}
	}
	return b.envFiles[ref]
}

// acquire takes the lock.
func (e *sandboxEnvFiles) acquire(ctx context.Context) error {
	select {
	case e.lock <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (e *sandboxEnvFiles) release() { <-e.lock }

func (b *backend) forgetEnvFiles(ref sandbox.Ref) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.envFiles, ref)
}

// envSecrets returns the values that a sandbox's .env files are known to hold, or to have held.
func (c *call) envSecrets(ref sandbox.Ref) []string {
	c.backend.mu.Lock()
	defer c.backend.mu.Unlock()
	if known := c.backend.envFiles[ref]; known != nil && !c.loaded.Config.Workspace.ShowEnvSecrets {
		return known.values.Values()
	}
	return nil
}

func (c *allowedCall) knowsEnvSecrets() bool {
	return c.envFiles != nil && len(c.envSecrets(c.conn.Ref)) > 0
}

// readProjectEnv learns the secrets of the project's .env files, and returns their paths. It finds the
// files in a new scan, or else in the last one.
func (b *backend) readProjectEnv(ctx context.Context, loaded *config.Loaded, scan bool) (paths []string) {
	project := b.manager.Projects.Of(loaded)
	if project == nil || loaded.Config.Workspace.ShowEnvSecrets {
		return nil
	}
	// If either fails, the files that were found before are still read.
	query := envfile.Query{}
	query.Global, _ = b.manager.Projects.GlobalIgnore(ctx, loaded)
	snapshot := project.LastScan()
	if scan {
		snapshot, _ = project.Scan(ctx, b.manager.Projects.Rules(ctx, loaded))
	}
	// These are found even where workspace.exclude keeps them out of scans, since host tools still see them.
	query.Also = []string{".env", ".env.local"}
	query.Also = append(query.Also, project.SharedEnvFiles()...)
	b.mu.Lock()
	reader := b.envReaders[project]
	if reader == nil {
		reader = project.NewEnvReader()
		b.envReaders[project] = reader
	}
	b.mu.Unlock()
	var values []string
	for _, file := range reader.Read(snapshot, query) {
		paths, values = append(paths, file.Path), append(values, file.Secrets...)
	}
	b.secrets.AddProjectEnv(values)
	return paths
}

// maskProjectEnv is for a call that reads stored content, and prepares no sandbox.
func (c *call) maskProjectEnv(ctx context.Context) {
	if c.caller.Tenant == "" && len(c.backend.readProjectEnv(ctx, c.loaded, true)) > 0 {
		c.masker = c.masker.With(c.backend.secrets.ProjectEnv(c.loaded)...)
	}
}

// maskStored adds the secrets of .env files in a checkpoint, which no file may hold any more.
func (c *call) maskStored(secrets []string) {
	if !c.loaded.Config.Workspace.ShowEnvSecrets {
		c.masker = c.masker.With(secrets...)
	}
}

// maskEnvFiles has the call mask what the .env files of the project and of the open sandbox hold now.
func (c *allowedCall) maskEnvFiles(ctx context.Context) error {
	if c.loaded.Config.Workspace.ShowEnvSecrets {
		return nil
	}
	err := c.maskSandboxEnv(ctx, c.envQuery(ctx))
	if err == nil {
		c.presumed = nil
	}
	return err
}

// presumeEnvFiles is maskEnvFiles with the sandbox's last answer in place of a new one.
func (c *allowedCall) presumeEnvFiles(ctx context.Context) error {
	if c.loaded.Config.Workspace.ShowEnvSecrets {
		return nil
	}
	query, env := c.envQuery(ctx), c.backend.envFilesOf(c.conn.Ref)
	if err := env.acquire(ctx); err != nil {
		return err
	}
	c.recallEnvHistory(ctx, env)
	last := env.last
	env.release()
	if last.sum == (tree.Hash{}) {
		return c.maskSandboxEnv(ctx, query)
	}
	c.envFiles, c.presumed = &last, &wire.KnownEnv{Query: query, Sum: last.sum}
	c.maskEnvValues(last.values)
	return nil
}

// envQuery has the call mask the project's .env files, and returns the question for the sandbox.
func (c *allowedCall) envQuery(ctx context.Context) envfile.Query {
	query := envfile.Query{Global: c.conn.Ignore()}
	if c.caller.Tenant == "" && !c.conn.InPlace {
		query.Ignored = c.backend.readProjectEnv(ctx, c.loaded, false)
		c.masker = c.masker.With(c.backend.secrets.ProjectEnv(c.loaded)...)
	}
	return query
}

// maskSandboxEnv is the sandbox's part of maskEnvFiles.
func (c *allowedCall) maskSandboxEnv(ctx context.Context, query envfile.Query) error {
	if c.loaded.Config.Workspace.ShowEnvSecrets {
		return nil
	}
	query.Global = c.conn.Ignore()
	env := c.backend.envFilesOf(c.conn.Ref)
	if err := env.acquire(ctx); err != nil {
		return err
	}
	defer env.release()
	files, err := wire.EnvFiles.Call(ctx, c.conn.Session, query)
	if err != nil {
		return err
	}
	c.recallEnvHistory(ctx, env)
	answer := envAnswer{sum: envfile.Sum(files)}
	if !c.extendEnvHistory(ctx, env, files) {
		answer.sum = tree.Hash{}
	}
	for _, file := range files {
		answer.values = append(answer.values, file.Secrets...)
		versions, known := env.files[file.Path]
		switch {
		case bytes.Equal(file.Content, versions.seen), !known && len(env.files) >= maxEnvFiles:
		case c.repairEnvFile(ctx, versions.good, file):
			env.files[file.Path], answer.sum = envVersions{good: versions.good}, tree.Hash{}
		case len(file.Secrets) > 0:
			env.files[file.Path] = envVersions{file, file.Content}
		default:
			env.files[file.Path] = envVersions{versions.good, file.Content}
		}
	}
	c.envFiles, env.last = &answer, answer
	c.maskEnvValues(answer.values)
	return nil
}

// maskEnvValues remembers secrets of the sandbox's .env files, and has the call mask them with the earlier ones.
func (c *allowedCall) maskEnvValues(values []string) {
	values = c.backend.envFilesOf(c.conn.Ref).values.Add(values)
	// The agent chooses these values, and must not be able to hide changes from a person with them.
	if !c.caller.User || c.needs.showsContent {
		c.masker = c.masker.With(values...)
	}
}

// maskNamedEnvFiles is for a result that shows these paths, which may be .env files that no scan has seen.
func (c *allowedCall) maskNamedEnvFiles(ctx context.Context, names ...string) error {
	var query envfile.Query
	for _, name := range slices.Compact(names) {
		if inside, err := c.layout.inWorkspace(name); err == nil && envfile.IsName(path.Base(inside)) {
			query.Also = append(query.Also, inside)
		}
	}
	if query.Also == nil {
		return nil
	}
	return c.maskSandboxEnv(ctx, query)
}

// repairEnvFile puts the real values back where a command wrote their masks, and reports whether it did.
func (c *allowedCall) repairEnvFile(ctx context.Context, good, now envfile.File) bool {
	name := c.layout.shown(now.Path)
	utf8, _ := content.LookupCharset("")
	written := utf8.Decode(string(now.Content))
	repaired, restored, whole := mask.New(good.Secrets...).Unmask(utf8.Decode(string(good.Content)), written)
	if restored > 0 {
		_, err := wire.Edit.Call(ctx, c.conn.Session, wire.EditRequest{Path: wire.Path{Name: "./" + now.Path}, Whole: &wire.Replacement{Old: written, New: repaired}})
		if err != nil {
			restored, whole = 0, false
		} else {
			c.note(fmt.Sprintf("A command wrote %s over %s in %s, so the real text was put back. Run again whatever read the file meanwhile.",
				mask.Placeholder, text.Count(restored, "secret"), name))
		}
	}
	if !whole {
		c.note(fmt.Sprintf("%s has lost a secret, and holds %s, which is only how results show one. Call restore to get the value back, and change the file with edit.",
			name, mask.Placeholder))
	}
	return restored > 0
}

// noteMasked tells that a command's output is not what it printed.
func (c *call) noteMasked(state wire.Result) {
	switch {
	case !state.Masked:
	case c.caller.User:
		c.note("The output holds a secret, shown as " + mask.Placeholder + ". For the exact bytes, write them to a file and use `sandbox-mcp cp`.")
	default:
		c.note("The output holds a secret, shown as " + mask.Placeholder + ". Programs get the real value; do not copy the " + mask.Placeholder + " into a command.")
	}
}
