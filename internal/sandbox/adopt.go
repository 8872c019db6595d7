package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"sandbox-mcp/internal/config"
	recordstore "sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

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
	found := slices.DeleteFunc(m.owner.labelledInPools(ctx, cfg, list), func(r record) bool {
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
			adopted, err := m.owner.adoptRecord(ctx, own, r, isOriginal)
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
		if err := m.teardown.evictAdopted(ctx, adopted); err != nil {
			notes = append(notes, fmt.Sprintf("The sandbox %q could not be saved, so it keeps its environment: %v", adopted.Name, err))
		}
	}
	return names, notes, nil
}

// adoptRecord stores the record from an environment's labels, under a name where it replaces no work.
func (o *owner) adoptRecord(ctx context.Context, own recordstore.Identity, r record, ofOriginal bool) (identity, error) {
	unlock, err := o.records.lock(ctx, sandboxLock, r.identity)
	if err != nil {
		return r.identity, err
	}
	old, err := o.records.table().Table.Get(ctx, r.Tenant, r.id())
	switch {
	case err != nil, old != nil && old.Key == r.Key && old.Build == r.Build && old.Phase == ready:
	case old == nil, ofOriginal && own.Copy && old.Maker.Store != own.ID && !old.CreatedAt.After(r.CreatedAt):
		err = o.records.put(ctx, r)
	default:
		unlock()
		return o.adoptRecord(ctx, own, r.renamed(), false)
	}
	unlock()
	return r.identity, err
}

func (td *teardown) evictAdopted(ctx context.Context, id identity) error {
	unlock, err := td.records.lock(ctx, sandboxLock, id)
	if err != nil {
		return err
	}
	defer unlock()
	r, err := td.records.get(ctx, id)
	if err != nil || r == nil {
		return err
	}
	return td.evict(ctx, *r)
}
