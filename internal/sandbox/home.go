package sandbox

import (
	"bytes"
	"cmp"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
)

const (
	// homeArchive is the one file in the tree that pins a home folder.
	homeArchive = "home.tar.enc"
	// minHomeLimit is what a home folder may hold even where workspace.max_size is less.
	minHomeLimit = 4 << 30
	homeKeySize  = 32
)

// A savedHome is the record of a home folder that outlives its environments. The archive is in no checkpoint, so
// nothing but this sandbox reaches it. It may hold a login, and the store frees garbage late, so it is encrypted:
// deleting this record destroys it at once. Its JSON form is part of the state format.
type savedHome struct {
	Key []byte `json:"key"`           // for AES-CTR; the archive starts with its IV, and the store checks that it is whole
	Git string `json:"git,omitempty"` // the entry's Home when it was saved

	Behind bool `json:"behind,omitempty"` // a later environment was removed without being saved
}

func (m *Manager) homes() record.Table[savedHome] {
	return record.NewTable[savedHome](m.options.Store.Records(), "home")
}

func (id identity) homePin() string { return "home/" + id.id() }

// ownsHome reports whether the environment's home folder is the sandbox's, and not the user's own.
func (e entry) ownsHome() bool { return e.Engine.Provider != config.ProviderLocal }

func (h savedHome) crypt(iv []byte, r io.Reader) (io.Reader, error) {
	block, err := aes.NewCipher(h.Key)
	if err != nil {
		return nil, errs.Corrupt.Errorf("the key of the saved home folder is damaged: %w", err)
	}
	return cipher.StreamReader{S: cipher.NewCTR(block, iv), R: r}, nil
}

// saveHome replaces the saved home folder, once the new copy has been read back.
func (m *Manager) saveHome(ctx context.Context, e entry, session *wire.Session) error {
	// Until the set-up has been tried, the saved one has not been put back.
	if !e.ownsHome() || !e.Setup.hasEnded() {
		return nil
	}
	guest, err := wire.Info.Call(ctx, session, wire.None{})
	if err == nil {
		err = m.mendHome(ctx, session, guest, e, func(...string) {}) // No call waits for a result.
	}
	if err != nil {
		return err
	}
	var saved savedHome
	err = m.homes().Update(ctx, e.Tenant, e.id(), func(old *savedHome) (*savedHome, error) {
		saved = savedHome{Key: randomBytes(homeKeySize), Git: e.Home}
		if old != nil {
			saved.Key = old.Key
		}
		return &saved, nil
	})
	if err != nil {
		return err
	}
	store := m.options.Store.Checkpoints(e.Tenant)
	batch, err := store.Begin(ctx)
	if err != nil {
		return err
	}
	defer batch.Close()
	packed, err := wire.HomePack.Open(ctx, session, wire.None{})
	if err != nil {
		return err
	}
	defer packed.Close()
	iv, limit := randomBytes(aes.BlockSize), max(e.MaxSize, minHomeLimit)
	encrypted, err := saved.crypt(iv, packed)
	if err != nil {
		return err
	}
	archive := tree.Entry{Name: homeArchive, Kind: tree.File, Mode: 0o600}
	if archive.Hash, archive.Size, err = batch.PutBlob(ctx, io.MultiReader(bytes.NewReader(iv), io.LimitReader(encrypted, limit))); err != nil {
		return fmt.Errorf("save the home folder: %w", err)
	}
	if archive.Size >= limit {
		return errs.LimitExceeded.Errorf("the sandbox's home folder holds more than %s apart from ~/.cache; delete some of it, or raise workspace.max_size", text.Size(limit))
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
	return store.Pin(ctx, e.homePin(), []tree.Hash{root}, batch)
}

// markHomeBehind has the next environment say that its home folder lacks the latest changes.
func (m *Manager) markHomeBehind(ctx context.Context, e entry) error {
	if !e.ownsHome() {
		return nil
	}
	return m.homes().Update(ctx, e.Tenant, e.id(), func(old *savedHome) (*savedHome, error) {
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

// restoreHome puts the saved home folder into a new environment. It comes after all that is generated there,
// which the guest then knows to leave out of the next copy.
func (m *Manager) restoreHome(ctx context.Context, conn *Conn, e entry) error {
	if !e.ownsHome() {
		return nil
	}
	saved, err := m.homes().Get(ctx, e.Tenant, e.id())
	if err != nil {
		return err
	}
	archive, err := m.readHome(ctx, e, saved)
	if errors.Is(err, errs.Corrupt) {
		conn.notify(fmt.Sprintf("The saved home folder is damaged, so the sandbox has a new one: %v.", err))
	} else if err != nil {
		return err
	}
	defer archive.Close()
	if saved != nil && saved.Behind {
		conn.notify("The old environment could not start, since a path that it showed is gone from the host. So the home folder may lack its latest changes.")
	}
	result, err := unpackHome(ctx, conn.Session, wire.HomeUnpackRequest{Skip: saved.outdated(e)}, archive)
	if failed := result.Failed; len(failed) > 0 {
		conn.notify(fmt.Sprintf("Parts of the home folder could not be put back, since the new environment has something else there: %s.", text.Visible(text.Some(failed, len(failed)))))
	}
	return err
}

// mendHome follows a restart of the sandbox's machine. It puts the saved copy in place of each file that lost its
// content. The rest stays, since it is newer than the copy.
func (m *Manager) mendHome(ctx context.Context, session *wire.Session, guest wire.GuestInfo, e entry, notify func(...string)) error {
	if !guest.HomeInDoubt || !e.ownsHome() || !e.Setup.hasEnded() {
		return nil
	}
	saved, err := m.homes().Get(ctx, e.Tenant, e.id())
	if err != nil {
		return err
	}
	archive, err := m.readHome(ctx, e, saved)
	if err != nil && !errors.Is(err, errs.Corrupt) {
		return err
	}
	defer archive.Close()
	result, err := unpackHome(ctx, session, wire.HomeUnpackRequest{Skip: saved.outdated(e), Mend: true}, archive)
	if mended := result.Mended; len(mended) > 0 {
		notify(fmt.Sprintf("The sandbox's machine went down, and files in the home folder lost their content. They are back as last saved: %s.", text.Visible(text.Some(mended, len(mended)))))
	}
	return err
}

// outdated lists what must not come back, since the user's settings have changed. The receiver may be nil.
func (h *savedHome) outdated(e entry) []string {
	if h == nil || h.Git == e.Home {
		return nil
	}
	return append(slices.Collect(maps.Keys(gitrepo.Settings{}.HomeFiles())), gitrepo.ProgramsFolder)
}

// readHome returns the decrypted archive. That is empty if there is none, and with an error.
func (m *Manager) readHome(ctx context.Context, e entry, saved *savedHome) (io.ReadCloser, error) {
	empty := io.NopCloser(bytes.NewReader(nil))
	if saved == nil {
		return empty, nil
	}
	blob, err := openHome(ctx, m.options.Store.Checkpoints(e.Tenant), e.homePin())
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

// openHome returns a pinned archive that is whole, or nil if there is none.
func openHome(ctx context.Context, store checkpoint.Store, pin string) (io.ReadCloser, error) {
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

func (m *Manager) deleteHome(ctx context.Context, id identity) error {
	if saved, err := m.homes().Get(ctx, id.Tenant, id.id()); err != nil || saved == nil {
		return err
	}
	if err := m.options.Store.Checkpoints(id.Tenant).Pin(ctx, id.homePin(), nil, nil); err != nil {
		return err
	}
	return m.homes().Delete(ctx, id.Tenant, id.id())
}

// SaveHome saves the home folder now, so that it also outlives an environment that is lost without warning.
func (b *Conn) SaveHome(ctx context.Context) error {
	unlock, err := b.manager.lock(ctx, b.entry.identity)
	if err != nil {
		return err
	}
	defer unlock()
	e, err := b.recorded(ctx)
	if err != nil {
		return err
	}
	return b.manager.saveHome(ctx, *e, b.Session)
}
