package store

import (
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"sandbox-mcp/internal/files/tree"
)

// maxCachedEntries bounds the cache of trees to about 13 MB.
const maxCachedEntries = 100_000

// A treeCache keeps the decoded trees that were used last.
type treeCache struct {
	mu      sync.Mutex
	lru     *simplelru.LRU[treeKey, tree.Tree]
	entries int
}

// The tenant is in the key so that knowing a hash does not give access to another's tree.
type treeKey struct {
	tenant string
	hash   tree.Hash
}

func newTreeCache() *treeCache {
	c := &treeCache{}
	// It fails only for a size below one.
	c.lru, _ = simplelru.NewLRU(maxCachedEntries, func(_ treeKey, t tree.Tree) { c.entries -= weight(t) })
	return c
}

// weight is what a tree counts towards maxCachedEntries. The cache's own bookkeeping counts as two entries.
func weight(t tree.Tree) int { return cap(t) + 2 }

func (c *treeCache) get(tenant string, hash tree.Hash) (tree.Tree, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lru.Get(treeKey{tenant, hash})
}

func (c *treeCache) add(tenant string, hash tree.Hash, t tree.Tree) {
	c.mu.Lock()
	defer c.mu.Unlock()
	key := treeKey{tenant, hash}
	if c.lru.Contains(key) {
		return
	}
	c.lru.Add(key, t)
	// The newest stays even if it is too large, or each lookup in a huge folder would decode it again.
	for c.entries += weight(t); c.entries > maxCachedEntries && c.lru.Len() > 1; {
		c.lru.RemoveOldest()
	}
}
