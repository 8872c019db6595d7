package native

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	files "sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/toolcache"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/onhost"
)

// CopyCaches implements [provider.Provider]. Of an overlay it copies only the upper layer, since the fork sees the
// host's part by itself.
func (p *Provider) CopyCaches(ctx context.Context, parentID string, spec provider.Spec, spare files.Spare) ([]string, error) {
	return p.forEachCache(ctx, parentID, spec, func(cache *toolcache.Cache, to string) (copied bool, _ error) {
		if os.MkdirAll(filepath.Dir(to), 0o700) != nil || cache.CopyTo(ctx, to, spare) != nil {
			return false, onhost.RemoveTree(to)
		}
		return true, nil
	})
}

// PrepareCaches implements [provider.Provider].
func (p *Provider) PrepareCaches(ctx context.Context, parent provider.Spec, spare files.Spare) error {
	_, err := p.forEachCache(ctx, parent.ID, parent, func(cache *toolcache.Cache, _ string) (bool, error) {
		return true, cache.AddTo(ctx, spare)
	})
	return err
}

// forEachCache calls copyTo with each of the parent's caches that fits the limits, and with its place in the
// environment of spec. It names the caches that were not copied.
func (p *Provider) forEachCache(ctx context.Context, parentID string, spec provider.Spec, copyTo func(*toolcache.Cache, string) (bool, error)) (left []string, _ error) {
	parent, errParent := p.Folder(parentID)
	folder, err := p.Folder(spec.ID)
	if err := errors.Join(err, errParent); err != nil {
		return nil, err
	}
	plan, err := p.driver.newMountPlan(folder, spec)
	if err != nil {
		return nil, err
	}
	plan.add(
		mount{Kind: writable, Source: folder.Path("tmp"), Target: "/tmp"},
		mount{Kind: writable, Source: folder.Path("home"), Target: plan.home},
	)
	plan.addToolchains()
	plan.sortAndPrune()

	var caches []*toolcache.Cache
	kept := plan.cacheStorage()
	for target, storage := range kept {
		// The parent's commands can make links below the top folder, so the rest is opened within that.
		top, below, _ := strings.Cut(strings.TrimPrefix(storage, string(folder)+"/")+"/.", "/")
		outer, err := os.OpenRoot(parent.Path(top))
		if err != nil {
			continue
		}
		root, err := outer.OpenRoot(below)
		_ = outer.Close()
		if err == nil {
			defer root.Close()
			caches = append(caches, &toolcache.Cache{Name: target, Root: root})
		}
	}
	chosen, left := toolcache.Choose(caches)
	for _, cache := range chosen {
		copied, err := copyTo(cache, kept[cache.Name])
		if err != nil {
			return nil, err
		}
		if !copied {
			left = append(left, cache.Name)
		}
	}
	return left, ctx.Err()
}

// cacheStorage maps each cache to the folder on the host that gets the sandbox's writes to it. None of those folders
// lies in another.
func (plan *mountPlan) cacheStorage() map[string]string {
	storage := map[string]string{}
	var taken []string
	for i := range plan.caches {
		plan.caches[i] = plan.realPath(plan.caches[i])
	}
	slices.Sort(plan.caches)
	for _, target := range plan.caches {
		m := enclosing(plan.mounts, target)
		dir := filepath.Join(m.Source, strings.TrimPrefix(target, m.Target))
		if m.Kind == overlay {
			dir = filepath.Join(m.Layer, "upper", strings.TrimPrefix(target, m.Target))
		}
		if (m.Kind == overlay || m.Kind == writable) && !withinAny(dir, taken...) {
			storage[target], taken = dir, append(taken, dir)
		}
	}
	return storage
}
