package ignore

import (
	"sync"

	"sandbox-mcp/internal/files/tree"
)

// cacheBudget bounds a [Cache], in bytes of the files that were parsed.
const cacheBudget = 32 << 20

// A Cache keeps parsed ignore files and indexes by the hash of their content, for any number of
// [Repo] values at once. The zero Cache is ready, and a nil one keeps nothing.
type Cache struct {
	mu     sync.Mutex
	parsed map[cacheKey]parsed
	weight int64
}

type cacheKey struct {
	hash tree.Hash
	role role
	fold bool
}

// A role is what a file is read as.
type role uint8

const (
	asPatterns role = iota
	asIndex
	asConfig
	asPointer
)

// parsed holds the field of its file's role.
type parsed struct {
	patterns   *Patterns
	index      *index
	ignoreCase bool
	pointer    string
}

func (c *Cache) get(key cacheKey) (parsed, bool) {
	if c == nil {
		return parsed{}, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	p, ok := c.parsed[key]
	return p, ok
}

func (c *Cache) put(key cacheKey, p parsed, size int64) {
	// A byte of a pattern becomes a token of this many.
	const tokenSize, entryOverhead = 16, 256
	if key.role == asPatterns {
		size *= tokenSize
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// Starting afresh is rare, and costs one more parse of each file that is still in use.
	c.weight += size + entryOverhead
	if c.parsed == nil || c.weight > cacheBudget {
		c.parsed, c.weight = map[cacheKey]parsed{}, size
	}
	c.parsed[key] = p
}
