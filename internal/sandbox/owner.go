package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	recordstore "sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

// Several stores may use one engine. Three rules keep each to its own environments, on every provider:
//
//   - The store's id is part of a new environment's key, so two stores never want the same one.
//   - An environment without a record gets one only if its labels name this store, or a lost one in the same place.
//   - A copy of a store reads the records that it got from the original as those of evicted sandboxes.
//
// Only [Manager.AdoptStore] crosses that line.

// unnamedStore stands for the store of an environment that format 1 made, whose labels name none.
const unnamedStore = "unnamed"

const noticeInherited = "The store is a restored or copied one, so the sandbox was rebuilt from its newest checkpoint here, " +
	"and its former environment was left to the original store. " + lostFiles

// A maker is the store that made an environment.
type maker struct {
	Store string `json:"store"`
	Place string `json:"place,omitempty"` // see [recordstore.Identity]
	// InKey is false for an environment in the state folder of an embedded store, which goes wherever that store goes.
	InKey bool `json:"in_key,omitempty"`
}

func (mk maker) keyPart() string {
	if mk.InKey {
		return mk.Store
	}
	return ""
}

func (es *engines) inStateFolder(own recordstore.Identity, engine provider.Engine) bool {
	return own.Embedded && es.properties(engine).OnHost
}

// madeHere returns the record with the maker and the key of an environment that this store makes now.
func (m *Manager) madeHere(ctx context.Context, cfg *config.Loaded, r record) (record, error) {
	own, err := m.options.Store.Identity(ctx)
	r.Maker, r.inherited = maker{Store: own.ID, Place: own.Place, InKey: !m.engines.inStateFolder(own, r.Engine)}, false
	r.Key = keyOf(r, cfg)
	return r, err
}

// isOriginals reports whether a record's environment belongs to the store that this one is a copy of.
func (es *engines) isOriginals(own recordstore.Identity, r record) bool {
	copiedAlong := es.inStateFolder(own, r.Engine) && !r.Maker.InKey && r.View == nil
	return own.Copy && r.Maker.Store != own.ID && !copiedAlong
}

// ownsLabelled reports whether the environment whose labels hold r is this store's.
func (m *Manager) ownsLabelled(ctx context.Context, r record) bool {
	own, err := m.options.Store.Identity(ctx)
	return err == nil && (m.engines.inStateFolder(own, r.Engine) && !r.Maker.InKey ||
		own.Owns(r.Maker.Store) || m.options.Store.Replaces(ctx, r.Maker.Place))
}

// disowned reports whether the store has turned out to be a copy since the connection was made.
func (c *Conn) disowned(ctx context.Context) bool {
	own, err := c.manager.options.Store.Identity(ctx)
	return err == nil && c.manager.engines.isOriginals(own, c.record)
}

// A recordTable is the table of records, but reads none that leads to an environment of the original's.
type recordTable struct {
	recordstore.Table[record]
	records records
}

func (t recordTable) Get(ctx context.Context, tenant, id string) (*record, error) {
	r, err := t.Table.Get(ctx, tenant, id)
	if r == nil {
		return nil, err
	}
	all, err := t.detach(ctx, []record{*r}, err)
	if err != nil {
		return nil, err
	}
	return &all[0], nil
}

func (t recordTable) List(ctx context.Context, tenant, prefix string) ([]record, error) {
	all, err := t.Table.List(ctx, tenant, prefix)
	return t.detach(ctx, all, err)
}

func (t recordTable) ListAll(ctx context.Context) ([]record, error) {
	all, err := t.Table.ListAll(ctx)
	return t.detach(ctx, all, err)
}

// detach keeps errRead, since a list has its good records beside the errors of the damaged ones.
func (t recordTable) detach(ctx context.Context, all []record, errRead error) ([]record, error) {
	if len(all) == 0 {
		return all, errRead
	}
	own, err := t.records.store.Identity(ctx)
	if err != nil {
		return nil, err
	}
	for i := range all {
		if r := &all[i]; t.records.engines.isOriginals(own, *r) {
			r.inherited, r.Phase = r.Phase != evicted, evicted
			if r.View != nil {
				r.View, r.Bind = nil, ""
			}
		}
	}
	return all, errRead
}

// labelledIn returns the records in the labels of an engine's environments, of every store and project.
func (m *Manager) labelledIn(ctx context.Context, list *listing, engine provider.Engine) (found []record) {
	environments, _ := list.environments(ctx, engine) // The listing keeps the failure.
	for _, env := range environments {
		if r, ok := recordInLabels(env); ok && r.Key == env.ID && CheckName(r.Name) == nil {
			// The labels do not say when it was last used, and it must not look idle.
			r.Phase, r.Engine, r.UsedAt = ready, engine, m.options.Now()
			found = append(found, r)
		}
	}
	return found
}

// labelledInPools is labelledIn for the engines of all pools.
func (m *Manager) labelledInPools(ctx context.Context, cfg *config.Loaded, list *listing) (found []record) {
	seen := map[provider.Engine]bool{}
	for _, pool := range poolsOf(cfg) {
		if pool.Provider == config.ProviderAuto {
			if pool.Provider, _ = m.engines.chooseAuto(ctx, cfg, pool); pool.Provider == "" {
				continue
			}
		}
		if engine := m.engines.ofPool(cfg, pool); !seen[engine] {
			seen[engine], found = true, append(found, m.labelledIn(ctx, list, engine)...)
		}
	}
	return found
}

// findNamesakes looks for environments with the name of a sandbox that has no record, in the engine where it would be
// made. It returns one that is this store's under an earlier id, or else a notice of other stores'. One under the present
// id needs no search, since it has the wanted key.
func (m *Manager) findNamesakes(ctx context.Context, want record) (lost *record, notice string) {
	own, err := m.options.Store.Identity(ctx)
	if err != nil || m.engines.inStateFolder(own, want.Engine) {
		return nil, ""
	}
	var others []record
	for _, r := range m.labelledIn(ctx, m.engines.newListing(), want.Engine) {
		switch {
		case r.identity != want.identity || r.Maker.Store == own.ID:
		case m.ownsLabelled(ctx, r):
			return &r, ""
		case r.Tenant == "": // A tenant is not told what other servers have.
			others = append(others, r)
		}
	}
	return nil, strings.Join(otherStoreNotes(others), " ")
}

// ownerNotes tells a person that the store is a copy, and of the project's environments that are not this store's. It asks
// no engine that the listing has not asked.
func (m *Manager) ownerNotes(ctx context.Context, cfg *config.Loaded, list *listing) (notes []string) {
	own, errOwn := m.options.Store.Identity(ctx)
	all, err := m.records.table().ListAll(ctx)
	if errOwn != nil || err != nil {
		return nil // The caller's own reads report that.
	}
	if own.Copy && (own.SharesPacks || slices.ContainsFunc(all, func(r record) bool { return r.inherited })) {
		notes = []string{copyNote(own)}
	}
	known := map[string]bool{}
	for _, r := range all {
		known[r.Key] = true
	}
	var others []record
	for engine := range list.found {
		for _, r := range m.labelledIn(ctx, list, engine) {
			told := len(notes) > 0 && slices.Contains(own.Earlier, r.Maker.Store)
			if r.Scope == Scope(cfg) && !known[r.Key] && !told && r.Maker.Store != own.ID && (r.Maker.InKey || !m.engines.inStateFolder(own, engine)) {
				known[r.Key], others = true, append(others, r)
			}
		}
	}
	return append(notes, otherStoreNotes(others)...)
}

func copyNote(own recordstore.Identity) string {
	return fmt.Sprintf("This store is a restored or copied one. It rebuilds its sandboxes from its checkpoints, and leaves the original's "+
		"environments and packs alone. If the original is gone for good, run `sandbox-mcp adopt --store %s`.", own.Earlier[len(own.Earlier)-1])
}

// warnOfCopy logs once that the store is a copy, since nobody may run a command on a server.
func (m *Manager) warnOfCopy(ctx context.Context) {
	if own, err := m.options.Store.Identity(ctx); err == nil && own.Copy && own.SharesPacks && m.warnedOf.Swap(own.ID) != own.ID {
		m.options.Log.Warn(copyNote(own))
	}
}

func otherStoreNotes(others []record) (notes []string) {
	byStore := map[string][]record{}
	for _, r := range others {
		id := cmp.Or(r.Maker.Store, unnamedStore)
		byStore[id] = append(byStore[id], r)
	}
	for _, id := range slices.Sorted(maps.Keys(byStore)) {
		const shown = 5
		names := slices.Compact(slices.Sorted(slices.Values(namesOf(byStore[id]))))
		if len(names) > shown {
			names = append(names[:shown], "…")
		}
		notes = append(notes, fmt.Sprintf("Another store has environments of this project in %s (%s), which are left alone. "+
			"If that store was yours and is lost, `sandbox-mcp adopt --store %s` takes them over.", byStore[id][0].Engine.Provider, strings.Join(names, ", "), id))
	}
	return notes
}

// AdoptStore takes over what another store left in the pools, and returns the names of the sandboxes.
//
// If that store is the original of this one, its packs come too, and its environments go on running. Any other's
// environments are saved and deleted, so that no two stores ever have the same one. Where this store has a sandbox of
// the same name with other work, the adopted one gets a new name. Force takes over from an original that is in use.
func (m *Manager) AdoptStore(ctx context.Context, cfg *config.Loaded, id string, force bool) (names, notes []string, _ error) {
	own, err := m.options.Store.Identity(ctx)
	if err != nil {
		return nil, nil, err
	}
	if id == own.ID {
		return nil, nil, errs.InvalidArgument.Errorf("%s is this store itself; `sandbox-mcp ls` names the others", id)
	}
	isOriginal, list := slices.Contains(own.Earlier, id), m.engines.newListing()
	found := slices.DeleteFunc(m.labelledInPools(ctx, cfg, list), func(r record) bool {
		if isOriginal {
			return !slices.Contains(own.Earlier, r.Maker.Store) || !r.Maker.InKey
		}
		return cmp.Or(r.Maker.Store, unnamedStore) != id || r.Scope != Scope(cfg) || !r.Maker.InKey && m.engines.inStateFolder(own, r.Engine)
	})
	// An environment that is not seen may be newer than its record, and would then be deleted as out of date.
	if err := errors.Join(slices.Collect(maps.Values(list.failed))...); err != nil {
		return nil, nil, fmt.Errorf("nothing was adopted, because a pool could not be listed: %w", err)
	}
	if len(found) == 0 && !isOriginal {
		return nil, nil, errs.NotFound.Errorf("the store %q has no environment of this project; `sandbox-mcp ls` names those that have", id)
	}

	var toEvict []identity
	writeRecords := func() error {
		for _, r := range found {
			adopted, err := m.adoptRecord(ctx, own, r, isOriginal)
			if err != nil {
				return err
			}
			names = append(names, adopted.Name)
			if !isOriginal || adopted != r.identity {
				toEvict = append(toEvict, adopted)
			}
		}
		return nil
	}
	switch {
	case isOriginal:
		err = m.options.Store.TakeOver(ctx, force, writeRecords)
	case own.Copy:
		err = errs.Conflict.Errorf("this store is a copy, and adopts no other store before its original. %s", copyNote(own))
	default:
		err = writeRecords()
	}
	if err != nil {
		return nil, nil, err
	}
	for _, adopted := range toEvict {
		if err := m.evictAdopted(ctx, adopted); err != nil {
			notes = append(notes, fmt.Sprintf("The sandbox %q could not be saved, so it keeps its environment: %v", adopted.Name, err))
		}
	}
	return names, notes, nil
}

// adoptRecord stores the record from an environment's labels, under a name where it replaces no work.
func (m *Manager) adoptRecord(ctx context.Context, own recordstore.Identity, r record, ofOriginal bool) (identity, error) {
	unlock, err := m.records.lock(ctx, sandboxLock, r.identity)
	if err != nil {
		return r.identity, err
	}
	old, err := m.records.table().Table.Get(ctx, r.Tenant, r.id())
	switch {
	case err != nil, old != nil && old.Key == r.Key && old.Build == r.Build && old.Phase == ready:
	case old == nil, ofOriginal && own.Copy && old.Maker.Store != own.ID && !old.CreatedAt.After(r.CreatedAt):
		err = m.records.put(ctx, r)
	default:
		unlock()
		suffix := "-" + digest(r.Key + r.Build)[:6]
		r.Name = r.Name[:min(len(r.Name), maxName-len(suffix))] + suffix
		return m.adoptRecord(ctx, own, r, false)
	}
	unlock()
	return r.identity, err
}

func (m *Manager) evictAdopted(ctx context.Context, id identity) error {
	unlock, err := m.records.lock(ctx, sandboxLock, id)
	if err != nil {
		return err
	}
	defer unlock()
	r, err := m.records.get(ctx, id)
	if err != nil || r == nil {
		return err
	}
	return m.evict(ctx, *r)
}
