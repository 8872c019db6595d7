package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	recordstore "sandbox-mcp/internal/store/record"
)

// Several stores may use one engine. Three rules keep each to its own environments, on every provider:
//
//   - The store's id is part of a new environment's key, so two stores never want the same one.
//   - An environment without a record gets one only if its labels name this store, or a lost one in the same place.
//   - A copy of a store reads the records that it got from the original as those of evicted sandboxes.
//
// Only [Manager.AdoptStore] crosses that line.

// An owner tells this store's environments from those of others, and gives them back the records that they have lost.
type owner struct {
	store   Store
	records records
	engines *engines
	now     func() time.Time
	log     *slog.Logger

	warnedOf atomic.Value // the store's id when it was last logged as a copy
}

// unnamedStore stands for the store of an environment that format 1 made, whose labels name none.
const unnamedStore = "unnamed"

const noticeInherited = "The store is a restored or copied one, so the sandbox was rebuilt from its newest checkpoint here, " +
	"and its former environment was left to the original store. " + lostFiles

// A maker is the store that made an environment.
type maker struct {
	Store string `json:"store"`
	Place string `json:"place,omitempty"` // see [recordstore.Identity]
	// InKey is false for an environment in the state folder of an embedded store, which goes wherever that store goes.
	InKey   bool   `json:"in_key,omitempty"`
	Account string `json:"account,omitempty"` // at a hosted service: see [provider.Provider.Account]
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
func (o *owner) madeHere(ctx context.Context, cfg *config.Loaded, r record) (record, error) {
	own, err := o.store.Identity(ctx)
	r.Maker, r.inherited = maker{Store: own.ID, Place: own.Place, InKey: !o.engines.inStateFolder(own, r.Engine)}, false
	r.Key = keyOf(r, cfg)
	return r, err
}

// isOriginals reports whether a record's environment belongs to the store that this one is a copy of.
func (es *engines) isOriginals(own recordstore.Identity, r record) bool {
	copiedAlong := es.inStateFolder(own, r.Engine) && !r.Maker.InKey && r.View == nil
	return own.Copy && r.Maker.Store != own.ID && !copiedAlong
}

// ownsLabelled reports whether the environment whose labels hold r is this store's, and still wanted.
func (o *owner) ownsLabelled(ctx context.Context, r record) bool {
	own, err := o.store.Identity(ctx)
	return err == nil && !o.records.isLeftover(ctx, r) && (o.engines.inStateFolder(own, r.Engine) && !r.Maker.InKey ||
		own.Owns(r.Maker.Store) || o.store.Replaces(ctx, r.Maker.Place))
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
func (o *owner) labelledIn(ctx context.Context, list *listing, engine provider.Engine) (found []record) {
	environments, _ := list.environments(ctx, engine) // The listing keeps the failure.
	for _, env := range environments {
		if r, ok := recordInLabels(env); ok && r.Key == env.ID && CheckName(r.Name) == nil {
			// The labels do not say when it was last used, and it must not look idle.
			r.Phase, r.Engine, r.UsedAt = ready, engine, o.now()
			found = append(found, r)
		}
	}
	return found
}

// labelledInPools is labelledIn for the engines of all pools.
func (o *owner) labelledInPools(ctx context.Context, cfg *config.Loaded, list *listing) (found []record) {
	seen := map[provider.Engine]bool{}
	for _, pool := range poolsOf(cfg) {
		if pool.Provider == config.ProviderAuto {
			if pool.Provider, _ = o.engines.chooseAuto(ctx, cfg, pool); pool.Provider == "" {
				continue
			}
		}
		if engine := o.engines.ofPool(cfg, pool); !seen[engine] {
			seen[engine], found = true, append(found, o.labelledIn(ctx, list, engine)...)
		}
	}
	return found
}

// recordsInLabels returns the project's sandboxes as the labels of this store's environments describe them.
func (o *owner) recordsInLabels(ctx context.Context, cfg *config.Loaded, list *listing) []record {
	return slices.DeleteFunc(o.labelledInPools(ctx, cfg, list), func(r record) bool { return r.Scope != Scope(cfg) || !o.ownsLabelled(ctx, r) })
}

// recoverRecord writes the record of a sandbox that has none, from its labels. The sandbox's lock is held.
func (o *owner) recoverRecord(ctx context.Context, cfg *config.Loaded, id identity) (*record, error) {
	for _, r := range o.recordsInLabels(ctx, cfg, o.engines.newListing()) {
		if r.identity == id {
			return &r, o.records.put(ctx, r)
		}
	}
	return nil, notFound(id.Name)
}

// recoverAllRecords gives a record to each of the project's environments that has none.
func (o *owner) recoverAllRecords(ctx context.Context, cfg *config.Loaded, list *listing) error {
	for _, r := range o.recordsInLabels(ctx, cfg, list) {
		known, err := o.records.get(ctx, r.identity)
		if err != nil {
			return err
		}
		if known != nil {
			continue
		}
		unlock, err := o.records.tryLock(ctx, sandboxLock, r.identity)
		if err != nil {
			return err
		}
		if unlock == nil {
			continue
		}
		// It may have been destroyed since it was listed, so look again under the lock.
		if known, err := o.records.get(ctx, r.identity); err == nil && known == nil {
			_, _ = o.recoverRecord(ctx, cfg, r.identity) // Not finding it is no failure.
		}
		unlock()
	}
	return nil
}

// findNamesakes looks for environments with the name of a sandbox that has no record, in the engine where it would be
// made. It returns one that is this store's under an earlier id, or else a notice of other stores'. One under the present
// id needs no search, since it has the wanted key.
func (o *owner) findNamesakes(ctx context.Context, want record) (lost *record, notice string) {
	own, err := o.store.Identity(ctx)
	if err != nil || o.engines.inStateFolder(own, want.Engine) {
		return nil, ""
	}
	var others []record
	for _, r := range o.labelledIn(ctx, o.engines.newListing(), want.Engine) {
		switch {
		case r.identity != want.identity || r.Maker.Store == own.ID:
		case o.ownsLabelled(ctx, r):
			return &r, ""
		case r.Tenant == "": // A tenant is not told what other servers have.
			others = append(others, r)
		}
	}
	return nil, strings.Join(otherStoreNotes(others), " ")
}

// notes tells a person that the store is a copy, and of the project's environments that are not this store's. It asks
// no engine that the listing has not asked.
func (o *owner) notes(ctx context.Context, cfg *config.Loaded, list *listing) (notes []string) {
	own, errOwn := o.store.Identity(ctx)
	all, err := o.records.table().ListAll(ctx)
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
		for _, r := range o.labelledIn(ctx, list, engine) {
			told := len(notes) > 0 && slices.Contains(own.Earlier, r.Maker.Store)
			if r.Scope == Scope(cfg) && !known[r.Key] && !told && r.Maker.Store != own.ID && (r.Maker.InKey || !o.engines.inStateFolder(own, engine)) {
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
func (o *owner) warnOfCopy(ctx context.Context) {
	if own, err := o.store.Identity(ctx); err == nil && own.Copy && own.SharesPacks && o.warnedOf.Swap(own.ID) != own.ID {
		o.log.Warn(copyNote(own))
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
