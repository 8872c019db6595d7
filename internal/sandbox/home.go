package sandbox

import (
	"bytes"
	"cmp"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	recordstore "sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/atomicfile"
	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/internal/workspace/gitrepo"
)

const (
	// homeArchive is the one file in the tree that pins a home folder.
	homeArchive = "home.tar.enc"
	// minHomeLimit is what a home folder may hold even where workspace.max_size is less.
	minHomeLimit = 4 << 30
	homeKeySize  = 32
	// homeMemory is what the save of a large home folder takes of a server's memory budget.
	homeMemory = 32 << 20
)

// A savedHome is the record of a home folder that outlives its environments. The archive is in no checkpoint, so
// nothing but this sandbox reaches it. It may hold a login, and the store frees garbage late, so it is encrypted:
// deleting this record destroys it at once. Its JSON form is part of the state format.
type savedHome struct {
	Key []byte `json:"key"`           // for AES-CTR; the archive starts with its IV, and the store checks that it is whole
	Git string `json:"git,omitempty"` // the record's GitConfig when it was saved

	Behind bool `json:"behind,omitempty"` // a later environment was evicted without being saved

	// These describe the archive, and are empty while it is being replaced.
	Stamp string    `json:"stamp,omitempty"` // see [wire.HomeState]
	Size  int64     `json:"size,omitempty"`
	At    time.Time `json:"at,omitzero"`
}

// homes keeps the sandboxes' home folders in the store, between one environment and the next.
type homes struct {
	store    Store
	engines  *engines
	admitter func(tenant string) workspace.Admit
}

func (hs homes) table() recordstore.Table[savedHome] {
	return recordstore.NewTable[savedHome](hs.store.Records(), "home")
}

func (id identity) homePin() string { return "home/" + id.id() }

// keeps reports whether the environment's home folder is the sandbox's, and not the user's own.
func (hs homes) keeps(r record) bool { return !hs.engines.properties(r.Engine).Unisolated }

func (h savedHome) crypt(iv []byte, r io.Reader) (io.Reader, error) {
	block, err := aes.NewCipher(h.Key)
	if err != nil {
		return nil, errs.Corrupt.Errorf("the key of the saved home folder is damaged: %w", err)
	}
	return cipher.StreamReader{S: cipher.NewCTR(block, iv), R: r}, nil
}

// save replaces the saved home folder, once the new copy has been read back.
func (hs homes) save(ctx context.Context, r record, session *wire.Session) error {
	// Until a run of the set-up has ended, the saved folder has not been put back, and must not be replaced.
	if !hs.keeps(r) || !r.Setup.hasEnded() {
		return nil
	}
	guest, err := wire.Info.Call(ctx, session, wire.None{})
	if err == nil {
		_, err = hs.repair(ctx, r, session, guest) // No call waits for the notice.
	}
	if err != nil {
		return err
	}
	// It is taken first, so that a change during the save counts as unsaved.
	state, err := wire.HomeStat.Call(ctx, session, wire.None{})
	if err != nil {
		return err
	}
	if err := hs.admitter(r.Tenant).Check(ctx, state.Size, true); err != nil {
		return fmt.Errorf("save the home folder: %w", err)
	}
	var saved savedHome
	err = hs.table().Update(ctx, r.Tenant, r.id(), func(old *savedHome) (*savedHome, error) {
		saved = savedHome{Key: randomBytes(homeKeySize), Git: r.GitConfig}
		if old != nil {
			saved.Key = old.Key
		}
		return &saved, nil
	})
	if err != nil {
		return err
	}
	store := hs.store.Checkpoints(r.Tenant)
	batch, err := store.Begin(ctx)
	if err != nil {
		return err
	}
	defer batch.Close()
	release := func() {}
	if state.Size > smallHome {
		if release, err = budget.Take(ctx, budget.Work, homeMemory); err != nil {
			return err
		}
	}
	defer release()
	packed, err := wire.HomePack.Open(ctx, session, wire.None{})
	if err != nil {
		return err
	}
	defer packed.Close()
	iv, limit := randomBytes(aes.BlockSize), r.homeLimit()
	encrypted, err := saved.crypt(iv, packed)
	if err != nil {
		return err
	}
	archive := tree.Entry{Name: homeArchive, Kind: tree.File, Mode: 0o600}
	if archive.Hash, archive.Size, err = batch.PutBlob(ctx, io.MultiReader(bytes.NewReader(iv), io.LimitReader(encrypted, limit))); err != nil {
		return fmt.Errorf("save the home folder: %w", err)
	}
	if archive.Size >= limit {
		return r.errHomeTooLarge()
	}
	root, err := batch.PutTree(ctx, tree.Tree{archive})
	if err == nil {
		err = batch.Commit(ctx)
	}
	if err == nil {
		err = store.CheckBlob(ctx, archive.Hash)
	}
	if err != nil {
		return fmt.Errorf("save the home folder: %w", err)
	}
	release()
	if err := store.Pin(ctx, r.homePin(), []tree.Hash{root}, batch); err != nil {
		return err
	}
	saved.Stamp, saved.Size, saved.At = state.Stamp, archive.Size, time.Now()
	return hs.table().Put(ctx, r.Tenant, r.id(), saved)
}

func (r record) homeLimit() int64 { return max(r.MaxSize, minHomeLimit) }

func (r record) errHomeTooLarge() error {
	return errs.LimitExceeded.Errorf("the sandbox's home folder holds more than %s apart from ~/.cache; delete some of it, or raise workspace.max_size", text.Size(r.homeLimit()))
}

// markBehind has the next environment say that its home folder lacks the latest changes.
func (hs homes) markBehind(ctx context.Context, r record) error {
	if !hs.keeps(r) {
		return nil
	}
	return hs.table().Update(ctx, r.Tenant, r.id(), func(old *savedHome) (*savedHome, error) {
		saved := cmp.Or(old, &savedHome{Key: randomBytes(homeKeySize)})
		saved.Behind = true
		return saved, nil
	})
}

func randomBytes(n int) []byte {
	random := make([]byte, n)
	rand.Read(random)
	return random
}

// restore puts the saved home folder into a new environment. It must come after the set-up and git's settings:
// the guest counts what is there by then as generated, and leaves it out when the folder is next saved.
func (hs homes) restore(ctx context.Context, r record, conn *Conn) error {
	if !hs.keeps(r) {
		return nil
	}
	saved, err := hs.table().Get(ctx, r.Tenant, r.id())
	if err != nil {
		return err
	}
	archive, err := hs.read(ctx, r, saved)
	if errors.Is(err, errs.Corrupt) {
		conn.notify(fmt.Sprintf("The saved home folder is damaged, so the sandbox has a new one: %v.", err))
	} else if err != nil {
		return err
	}
	defer archive.Close()
	if saved != nil && saved.Behind {
		conn.notify("The old environment could not start, since a path that it showed is gone from the host. So the home folder may lack its latest changes.")
	}
	result, err := unpackHome(ctx, conn.Session, wire.HomeUnpackRequest{Skip: saved.outdated(r)}, archive)
	if failed := result.Failed; len(failed) > 0 {
		conn.notify(fmt.Sprintf("Parts of the home folder could not be put back, since the new environment has something else there: %s.", text.Visible(text.Some(failed, len(failed)))))
	}
	return err
}

// repair is for after a restart of the sandbox's machine. It puts the saved copy in place of each file that
// lost its content. The rest stays, since it is newer than the copy.
func (hs homes) repair(ctx context.Context, r record, session *wire.Session, guest wire.GuestInfo) (notice string, _ error) {
	if !guest.HomeInDoubt || !hs.keeps(r) || !r.Setup.hasEnded() {
		return "", nil
	}
	saved, err := hs.table().Get(ctx, r.Tenant, r.id())
	if err != nil {
		return "", err
	}
	archive, err := hs.read(ctx, r, saved)
	if err != nil && !errors.Is(err, errs.Corrupt) {
		return "", err
	}
	defer archive.Close()
	result, err := unpackHome(ctx, session, wire.HomeUnpackRequest{Skip: saved.outdated(r), Mend: true}, archive)
	if mended := result.Mended; len(mended) > 0 {
		notice = fmt.Sprintf("The sandbox's machine went down, and files in the home folder lost their content. They are back as last saved: %s.", text.Visible(text.Some(mended, len(mended))))
	}
	return notice, err
}

// outdated lists what must not come back, since the user's settings have changed. The receiver may be nil.
func (h *savedHome) outdated(r record) []string {
	if h == nil || h.Git == r.GitConfig {
		return nil
	}
	return append(slices.Collect(maps.Keys(gitrepo.Settings{}.HomeFiles())), gitrepo.ProgramsFolder)
}

// read returns the decrypted archive. That is empty if there is none, and with an error.
func (hs homes) read(ctx context.Context, r record, saved *savedHome) (io.ReadCloser, error) {
	empty := io.NopCloser(bytes.NewReader(nil))
	if saved == nil {
		return empty, nil
	}
	blob, err := openPinnedHome(ctx, hs.store.Checkpoints(r.Tenant), r.homePin())
	if err != nil || blob == nil {
		return empty, err
	}
	var archive io.Reader
	iv := make([]byte, aes.BlockSize)
	if _, err = io.ReadFull(blob, iv); err == nil {
		archive, err = saved.crypt(iv, blob)
	}
	if err != nil {
		return empty, errors.Join(err, blob.Close())
	}
	return struct {
		io.Reader
		io.Closer
	}{archive, blob}, nil
}

// openPinnedHome returns a pinned archive that is whole, or nil if there is none.
func openPinnedHome(ctx context.Context, store checkpoint.Store, pin string) (io.ReadCloser, error) {
	roots, err := store.Pinned(ctx, pin)
	if err != nil || len(roots) == 0 {
		return nil, err
	}
	archive, err := tree.Lookup(ctx, store, roots[0], homeArchive)
	if err == nil {
		err = store.CheckBlob(ctx, archive.Hash)
	}
	if err != nil {
		return nil, err
	}
	return store.OpenBlob(ctx, archive.Hash)
}

func unpackHome(ctx context.Context, session *wire.Session, request wire.HomeUnpackRequest, archive io.Reader) (result wire.HomeUnpacked, _ error) {
	stream, err := wire.HomeUnpack.Open(ctx, session, request)
	if err != nil {
		return result, err
	}
	defer stream.Close()
	if _, err = io.Copy(stream, archive); err == nil {
		err = stream.CloseWrite()
	}
	if err == nil {
		err = stream.Recv(&result)
	}
	if err != nil {
		return result, fmt.Errorf("put the home folder back: %w", err)
	}
	return result, stream.Wait()
}

func (hs homes) delete(ctx context.Context, id identity) error {
	if saved, err := hs.table().Get(ctx, id.Tenant, id.id()); err != nil || saved == nil {
		return err
	}
	if err := hs.store.Checkpoints(id.Tenant).Pin(ctx, id.homePin(), nil, nil); err != nil {
		return err
	}
	return hs.table().Delete(ctx, id.Tenant, id.id())
}

// SaveHome saves the home folder now, so that it also outlives an environment that is lost without warning.
func (c *Conn) SaveHome(ctx context.Context) error {
	unlock, err := c.manager.records.lock(ctx, sandboxLock, c.record.identity)
	if err != nil {
		return err
	}
	defer unlock()
	r, err := c.currentRecord(ctx)
	if err != nil {
		return err
	}
	return c.manager.homes.save(ctx, *r, c.Session)
}

// writeGitConfig puts git's settings, hooks and filters in the sandbox's home folder, if they differ from those
// that r says are there, or were lost. It notes in r what it wrote.
func (c *Conn) writeGitConfig(ctx context.Context, r *record) error {
	git, err := c.manager.Projects.gitSettings(ctx, c.Config(), r.Tenant)
	if err != nil || c.Guest.Home == "" {
		return err
	}
	if c.hasUsersHome() {
		return c.writeRemotesOnHost(git)
	}
	git = c.withRemotes(git)
	want := digest([]any{git.HomeFiles(), git.Programs, git.Notices})
	if r.GitConfig == want && !c.lostGitConfig(ctx, git) {
		return nil
	}
	err = c.writeGitFiles(ctx, git, r.GitConfig != "")
	switch {
	case errors.Is(err, wire.ErrLost):
		return err
	case err != nil:
		c.notify(fmt.Sprintf("Git's settings could not be put in the sandbox's home folder, so the user's filters and hooks may not run: %v.", err))
	default:
		c.notify(git.Notices...)
		r.GitConfig = want
	}
	return nil
}

// refreshGitConfig follows a change to the user's git settings.
func (c *Conn) refreshGitConfig(ctx context.Context) error {
	if !c.git.Load().Stale() {
		return nil
	}
	git, err := c.manager.Projects.gitSettings(ctx, c.Config(), c.Tenant)
	if err != nil {
		return err
	}
	c.Workspace.SetIgnore(git.Ignore)
	r, err := c.manager.records.get(ctx, c.record.identity)
	if err != nil || r == nil {
		return err
	}
	before := r.GitConfig
	err = c.writeGitConfig(ctx, r)
	if err == nil && r.GitConfig != before {
		err = c.manager.records.update(ctx, c.record, func(recorded *record) { recorded.GitConfig = r.GitConfig })
	}
	if err == nil {
		c.git.Store(&git)
	}
	return err
}

func (c *Conn) inHome(name string) wire.Path { return wire.Path{Name: path.Join(c.Guest.Home, name)} }

// maxGitFilesAtOnce bounds the calls about git's settings that are under way together.
const maxGitFilesAtOnce = 16

func (c *Conn) lostGitConfig(ctx context.Context, git gitrepo.Settings) bool {
	files := git.HomeFiles()
	for name, program := range git.Programs {
		files[name] = program.Content
	}
	var reads errgroup.Group
	var lost atomic.Bool
	reads.SetLimit(maxGitFilesAtOnce)
	for name, content := range files {
		reads.Go(func() error {
			if len(content) > 0 && lostContent(ctx, c.Session, c.inHome(name)) {
				lost.Store(true)
			}
			return nil
		})
	}
	_ = reads.Wait() // None fails.
	return lost.Load()
}

func (c *Conn) writeGitFiles(ctx context.Context, git gitrepo.Settings, replace bool) error {
	if git.UsesLFS() && !c.Guest.GitLFS {
		git = git.WithoutLFS()
	}
	if replace {
		if _, err := wire.Remove.Call(ctx, c.Session, wire.RemoveRequest{Path: c.inHome(gitrepo.ProgramsFolder), All: true}); err != nil {
			return err
		}
	}
	var writes errgroup.Group // Together they take one round trip.
	writes.SetLimit(maxGitFilesAtOnce)
	write := func(request wire.WriteRequest) {
		writes.Go(func() error {
			_, err := wire.Write.Call(ctx, c.Session, request)
			return err
		})
	}
	for name, program := range git.Programs {
		write(wire.WriteRequest{Path: c.inHome(name), Content: program.Content, Mode: &program.Mode})
	}
	for name, content := range git.HomeFiles() {
		write(wire.WriteRequest{Path: c.inHome(name), Content: content})
	}
	return writes.Wait()
}

// lostContent reports whether a file is missing or blank, as a power cut can leave it.
func lostContent(ctx context.Context, session *wire.Session, file wire.Path) bool {
	start, err := wire.Read.Call(ctx, session, wire.ReadRequest{Path: file, Base64: true, Limit: 1})
	if err != nil {
		return errors.Is(err, errs.NotFound)
	}
	first, err := base64.StdEncoding.DecodeString(start.Content)
	return err == nil && atomicfile.ContentLost(first)
}
