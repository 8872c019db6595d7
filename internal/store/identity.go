package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/fileid"
)

// A copy of a database has all its rows, so it is told from the original by two things that are not in them.
//
// The first is its [sqldb.Location]. That leaves one doubt: a new instance at a known address may be a restart, a
// failover, or a copy whose address is spelled the same. The second settles it. A store that is in use counts up, in the
// database and then in a mark beside the packs, so a database that is behind the mark has been copied.
//
// A store that takes itself for a copy gets a new id, and from then on only reads what the earlier ids made. That is
// safe even if it is wrong, and [Store.TakeOver] puts it right.

const (
	// identityAge is how long a process relies on the identity that it has read.
	identityAge  = time.Second
	maxAddresses = 16

	markSuffix   = ".mark"
	maxMarkSize  = 1 << 10
	markInterval = 30 * time.Second
	// markSlack is how many counts a failover may lose.
	markSlack = 1
	// markPause keeps a new instance from counting, so that an original which is still in use gets ahead of it.
	markPause = 3 * time.Minute
	// inUseWithin is the age up to which a mark shows that its store is in use.
	inUseWithin = 2 * time.Minute
)

// An identityRecord is the stored identity, with where the database was last seen.
type identityRecord struct {
	record.Identity
	Tables    string    `json:"tables,omitempty"`
	Instance  string    `json:"instance"`
	Addresses []string  `json:"addresses"` // digests
	Count     int64     `json:"count,omitempty"`
	CountAt   time.Time `json:"count_at,omitzero"` // when the next count is due
}

func (r *identityRecord) renew(isCopy bool) {
	r.Earlier, r.ID, r.Copy = append(r.Earlier, r.ID), randomHex(8), isCopy
	r.Addresses, r.CountAt = nil, time.Time{}
}

// A seenIdentity is what this process last read.
type seenIdentity struct {
	record.Identity
	location sqldb.Location
	at       time.Time
}

// A mark is a file beside the packs that repeats a store's count.
type mark struct {
	Count int64     `json:"count"`
	At    time.Time `json:"at"`
}

func identityTable(in record.Store) record.Table[identityRecord] {
	return record.NewTable[identityRecord](in, "identity")
}

func addressDigest(l sqldb.Location) string { return tree.Sum([]byte(l.Address)).String()[:16] }

// Identity returns the store's identity. It can change while the store is open, and costs next to nothing.
func (s *Store) Identity(ctx context.Context) (record.Identity, error) {
	// A copy must learn at once that it has taken over, or it would rebuild a sandbox that it could resume.
	if seen := s.identity.Load(); seen != nil && !seen.Copy && time.Since(seen.at) < identityAge {
		return seen.Identity, nil
	}
	return s.readIdentity(ctx)
}

func (s *Store) readIdentity(ctx context.Context) (record.Identity, error) {
	here, err := s.db.Locate(ctx, "meta")
	if err != nil {
		return record.Identity{}, err
	}
	r, err := identityTable(s.Records()).Get(ctx, "", "")
	if errors.Is(err, errs.Corrupt) {
		// Nothing says any more what is this store's own.
		r = &identityRecord{Identity: record.Identity{ID: s.firstID}}
		r.renew(true)
		err = identityTable(s.Records()).Put(ctx, "", "", *r)
	}
	if err != nil {
		return record.Identity{}, err
	}
	seen := s.identity.Load()
	moved := r == nil || r.Tables != here.Tables || r.Instance != here.Instance
	if moved || (seen == nil || seen.location != here) && !slices.Contains(r.Addresses, addressDigest(here)) {
		if r, err = s.recordLocation(ctx, r, here, moved); err != nil {
			return record.Identity{}, fmt.Errorf("tell whether the store is a copy: %w", err)
		}
	}
	identity := r.Identity
	identity.Embedded, identity.SharesPacks = s.file != nil, s.sharesPacks
	if !identity.Copy {
		identity.Place = fmt.Sprint(addressDigest(here), " ", s.folderID.Inode, " ", s.folderID.Born)
	}
	s.identity.Store(&seenIdentity{identity, here, time.Now()})
	return identity, nil
}

// recordLocation brings the record up to date with where the database is. Old is nil if there was no record.
func (s *Store) recordLocation(ctx context.Context, old *identityRecord, here sqldb.Location, moved bool) (r *identityRecord, err error) {
	var newest mark
	durable := s.Records()
	switch {
	case old == nil:
		// The first synced commit makes the record durable too, and until then there is nothing to lose.
		durable = s.RelaxedRecords()
		old, err = s.firstIdentity(ctx, here)
	case moved && old.Tables == here.Tables && slices.Contains(old.Addresses, addressDigest(here)):
		newest, err = s.newestMark(ctx, old.Owned())
	}
	if err != nil {
		return nil, err
	}
	now, err := s.now(ctx, s.db)
	if err != nil {
		return nil, err
	}
	err = identityTable(durable).Update(ctx, "", "", func(stored *identityRecord) (*identityRecord, error) {
		if r = stored; r == nil {
			r = old
		}
		r.moveTo(here, newest, now)
		if s.file != nil {
			r.Addresses = r.Addresses[len(r.Addresses)-1:] // A file has one path, and a copy may be put at its last.
		}
		return r, nil
	})
	return r, err
}

// moveTo decides whether the database at a location is the one that the record describes, or a copy of it.
func (r *identityRecord) moveTo(here sqldb.Location, newest mark, now time.Time) {
	address := addressDigest(here)
	switch {
	case r.Tables == here.Tables && r.Instance == here.Instance:
	case r.Tables == here.Tables && slices.Contains(r.Addresses, address) && !r.isBehind(newest):
		r.CountAt = now.Add(markPause)
	default:
		r.renew(true)
	}
	r.Tables, r.Instance = here.Tables, here.Instance
	r.Addresses = append(slices.DeleteFunc(r.Addresses, func(known string) bool { return known == address }), address)
	r.Addresses = r.Addresses[max(len(r.Addresses)-maxAddresses, 0):]
}

func (r *identityRecord) isBehind(m mark) bool { return m.Count > r.Count+markSlack }

// firstIdentity is for a store that is new, or that format 1 wrote. The latter takes a new id in any case, so that two
// copies which cannot be told apart still keep out of each other's new packs and environments.
func (s *Store) firstIdentity(ctx context.Context, here sqldb.Location) (*identityRecord, error) {
	r := &identityRecord{Identity: record.Identity{ID: s.firstID}, Tables: here.Tables, Instance: here.Instance}
	var firstUse int64
	const oldestRow = `SELECT COALESCE(MIN(at), 0) FROM (SELECT created AS at FROM packs UNION ALL SELECT at FROM audit) AS times`
	if _, err := s.db.Query(ctx, oldestRow).One(&firstUse); err != nil || firstUse == 0 {
		return r, err
	}
	// A file cannot be younger than its rows. A dump is restored in the order of the tables' names, and not in the schema's.
	restored := s.file != nil && fileid.Of(s.filePath).Born > firstUse
	if s.file == nil {
		if _, err := s.db.Query(ctx, `SELECT 'audit'::regclass::oid < 'meta'::regclass::oid`).One(&restored); err != nil {
			return nil, err
		}
	}
	newest, err := s.newestMark(ctx, r.Owned())
	r.renew(restored || newest.Count > 0)
	return r, err
}

// newestMark returns the highest count and the latest time in the marks of some ids.
func (s *Store) newestMark(ctx context.Context, ids []string) (newest mark, _ error) {
	if !s.sharesPacks {
		return newest, nil
	}
	for _, id := range ids {
		file, err := s.bucket.Open(ctx, id+markSuffix, 0, maxMarkSize)
		if errors.Is(err, pack.ErrMissing) || errors.Is(err, pack.ErrNoBucket) {
			continue
		} else if err != nil {
			return newest, err
		}
		content, err := io.ReadAll(file)
		file.Close()
		if err != nil {
			return newest, err
		}
		var m mark
		_ = json.Unmarshal(content, &m) // A damaged mark says nothing, and the next count replaces it.
		newest.Count = max(newest.Count, m.Count)
		if m.At.After(newest.At) {
			newest.At = m.At
		}
	}
	return newest, nil
}

// Mark shows copies that this store is in use, and should run every minute while it is. A store that finds
// itself behind its marks becomes a copy, as the original does once another has taken over.
func (s *Store) Mark(ctx context.Context) error {
	if !s.sharesPacks {
		return nil
	}
	identity, err := s.readIdentity(ctx)
	if err != nil {
		return err
	}
	// The marks are read before the record, so that another process's new count is not taken for another store's.
	newest, err := s.newestMark(ctx, identity.Owned())
	if err != nil {
		return err
	}
	return s.count(ctx, func(r *identityRecord, now time.Time) bool {
		if r.ID == identity.ID && r.isBehind(newest) {
			addresses := r.Addresses
			r.renew(true)
			r.Addresses = addresses
		}
		// A time far ahead was written by a clock that has since been put right.
		return !now.Before(r.CountAt) || r.CountAt.Sub(now) > markPause
	})
}

// mayCollect is false early in a new instance's [markPause]. That may yet turn out to be a copy, to which the
// original's newest packs look like leftovers.
func (s *Store) mayCollect(ctx context.Context) (bool, error) {
	if err := s.Mark(ctx); err != nil || !s.sharesPacks {
		return err == nil, err
	}
	r, err := identityTable(s.Records()).Get(ctx, "", "")
	if err != nil || r == nil {
		return false, err
	}
	now, err := s.now(ctx, s.db)
	return err == nil && r.CountAt.Sub(now) <= markInterval, err
}

// count lets change alter the record and say whether to count up, and then repeats a new count in the marks.
func (s *Store) count(ctx context.Context, change func(r *identityRecord, now time.Time) (due bool)) error {
	now, err := s.now(ctx, s.db)
	if err != nil {
		return err
	}
	var counted identityRecord
	defer s.identity.Store(nil)
	err = identityTable(s.Records()).Update(ctx, "", "", func(r *identityRecord) (*identityRecord, error) {
		if r != nil && change(r, now) {
			r.Count, r.CountAt = r.Count+1, now.Add(markInterval)
			counted = *r
		}
		return r, nil
	})
	if err != nil || counted.ID == "" || !s.sharesPacks {
		return err
	}
	content, _ := json.Marshal(mark{counted.Count, now}) // It holds nothing that could fail.
	for _, id := range counted.Owned() {
		if err := s.bucket.Replace(ctx, id+markSuffix, content); err != nil {
			return err
		}
	}
	return nil
}

// TakeOver makes a copy the owner of all that its earlier ids made. If the original comes back and has the same packs, it
// becomes the copy. Without force, an original that is seen to be in use is errs.Conflict. First is called once nothing
// speaks against it.
func (s *Store) TakeOver(ctx context.Context, force bool, first func() error) error {
	identity, err := s.readIdentity(ctx)
	if err != nil {
		return err
	}
	if !identity.Copy {
		return first()
	}
	newest, err := s.newestMark(ctx, identity.Earlier)
	if err != nil {
		return err
	}
	now, err := s.now(ctx, s.db)
	if err != nil {
		return err
	}
	if age := now.Sub(newest.At); age < inUseWithin && !force {
		return errs.Conflict.Errorf("the original of this store was in use %s ago, and would lose its sandboxes and packs; "+
			"stop its servers and try again in %s, or give --force if it is gone", age.Round(time.Second), (inUseWithin - age).Round(time.Second))
	}
	if err := first(); err != nil {
		return err
	}
	return s.count(ctx, func(r *identityRecord, _ time.Time) bool {
		// The original may have counted further than its marks say.
		const lead = 1000
		r.Copy, r.Count = false, max(r.Count, newest.Count)+lead
		return true
	})
}

// Replaces reports whether this store was made anew in the place of a lost one, given that one's [record.Identity.Place].
// An embedded store whose folder can be found nearby was moved, and is not lost.
func (s *Store) Replaces(ctx context.Context, place string) bool {
	var (
		address string
		folder  fileid.ID
	)
	identity, err := s.Identity(ctx)
	if _, errPlace := fmt.Sscan(place, &address, &folder.Inode, &folder.Born); err != nil || errPlace != nil {
		return false
	}
	return strings.HasPrefix(identity.Place, address+" ") && (folder == s.folderID || folder.FindFolder(filepath.Dir(s.filePath)) == "")
}

// packPrefix starts the names of the packs that the store writes now. It is the id and a dot, or nothing for the first id.
func (s *Store) packPrefix(ctx context.Context) (string, error) {
	if !s.sharesPacks {
		return "", nil
	}
	identity, err := s.Identity(ctx)
	if err != nil || identity.ID == s.firstID {
		return "", err
	}
	return identity.ID + ".", nil
}

// parsePackName returns the id under which a pack was written, and its tenant's tag.
func (s *Store) parsePackName(name string) (id, tag string) {
	tag, _, _ = strings.Cut(name, "-")
	if id, tag, ok := strings.Cut(tag, "."); ok {
		return id, tag
	}
	return s.firstID, tag
}

// ownsPack reports whether the store may delete a pack. One with no name is in the database.
func (s *Store) ownsPack(identity record.Identity, name string) bool {
	id, _ := s.parsePackName(name)
	return name == "" || !s.sharesPacks || identity.Owns(id)
}
