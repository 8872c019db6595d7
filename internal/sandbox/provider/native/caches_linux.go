package native

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/toolcache"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/onhost"
)

// CopyCaches implements [provider.Provider]. Of an overlay it copies only the upper layer, since the fork sees the
// host's part by itself.
func (p *Provider) CopyCaches(ctx context.Context, parentID string, spec provider.Spec) (left []string, _ error) {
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
		to := kept[cache.Name]
		if os.MkdirAll(filepath.Dir(to), 0o700) != nil || cache.CopyTo(ctx, to) != nil {
			left = append(left, cache.Name)
			if err := onhost.RemoveTree(to); err != nil {
				return nil, err
			}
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
