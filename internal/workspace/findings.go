package workspace

import (
	"context"
	"encoding/json"
	"maps"
	"os"
	"slices"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
)

// fingerprintVersion must rise when scans, or what an automatic pull makes of them, change their meaning.
const fingerprintVersion = 1

// fingerprint returns a value that changes whenever the result of scanInto may. It stores nothing, and so is cheap.
func (p *Project) fingerprint(ctx context.Context, rules folder.Rules) (tree.Hash, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.scans == 0 && p.cache != "" {
		if fingerprint, ok := p.askForFingerprint(ctx, rules); ok {
			return fingerprint, nil
		}
	}
	fingerprint, _, err := p.scanForFingerprint(ctx, rules)
	if err == nil {
		p.shareScans()
	}
	return fingerprint, err
}

// scanForFingerprint scans the project, and the git folders outside it that are known so far. It also returns the
// project's own scan. The caller holds p.mu.
func (p *Project) scanForFingerprint(ctx context.Context, rules folder.Rules) (_ tree.Hash, own *folder.Snapshot, _ error) {
	p.index(p.path)
	var roots []tree.Hash
	for _, path := range slices.Sorted(maps.Keys(p.indexes)) {
		snapshot, err := p.scanFolder(ctx, path, folder.ScanOptions{Rules: rules})
		if err == nil {
			roots = append(roots, snapshot.Root)
		} else if path == p.path || errs.ClassOf(err) != errs.Unavailable {
			return tree.Hash{}, nil, err
		}
		if path == p.path {
			own = snapshot
		}
	}
	return fingerprintOf(rules, roots), own, nil
}

func fingerprintOf(rules folder.Rules, roots []tree.Hash) tree.Hash {
	data := []byte{fingerprintVersion}
	for _, hash := range append(roots, hashOf(rules)) {
		data = append(data, hash[:]...)
	}
	return tree.Sum(data)
}

// lastScansMatch reports whether a fingerprint stands for all that the latest scans saw. It does not if the project
// has changed since it was taken, or has turned out to use another git folder, or one that cannot be read.
func (p *Project) lastScansMatch(fingerprint tree.Hash) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	var roots []tree.Hash
	for _, path := range slices.Sorted(maps.Keys(p.indexes)) {
		last := p.indexes[path].Last()
		if last == nil {
			return false
		}
		roots = append(roots, last.Root)
	}
	return fingerprintOf(p.rules, roots) == fingerprint && len(p.sanitizer.Warnings()) == 0
}

// A finding says that an automatic pull has nothing to do, and names all that this depends on. So it never goes out of
// date, and a new process that comes upon one need not read the project.
type finding struct {
	Project, Base tree.Hash // the project's fingerprint, and the sandbox's base

	// These are set if the project has changes that the sandbox cannot take.
	Head   string
	Root   tree.Hash // of the head, whose id a later sandbox may use again
	Paused bool
	Ignore []string
	Notice bool // the changes are worth telling of
}

func (w *Workspace) findingFor(status projectStatus, head *checkpoint.Checkpoint) finding {
	f := finding{Project: status.fingerprint, Base: head.Base}
	if status.behind {
		f.Head, f.Root, f.Paused, f.Ignore, f.Notice = head.ID, head.Root, head.AutoPullPaused, w.ignore.Load().Global, status.notice
	}
	return f
}

// recallStatus returns what some process has found out about a fingerprint and a head.
func (w *Workspace) recallStatus(fingerprint tree.Hash, head *checkpoint.Checkpoint) (_ projectStatus, ok bool) {
	for _, status := range []projectStatus{{}, {behind: true}, {behind: true, notice: true}} {
		status.fingerprint, status.base, status.head = fingerprint, head.Base, head.ID
		if w.project.hasFinding(w.findingFor(status, head)) {
			return status, true
		}
	}
	return projectStatus{}, false
}

// Findings are kept as their hashes, in a file of one page. Each has a place that follows from its hash, and pushes
// out what was there. A torn or lost write matches no finding, so the file needs neither a lock nor a sync.
const (
	findingsSuffix = ".findings"
	findingPlaces  = 128
)

func placeOf(hash tree.Hash) int64 { return int64(hash[0]) % findingPlaces * int64(len(hash)) }

func (p *Project) keepFinding(f finding) {
	if file, err := p.openCacheFile(findingsSuffix); err == nil {
		defer file.Close()
		hash := hashOf(f)
		_, _ = file.WriteAt(hash[:], placeOf(hash)) // Only a cache.
	}
}

func (p *Project) hasFinding(f finding) bool {
	file, err := p.openCacheFile(findingsSuffix)
	if err != nil {
		return false
	}
	defer file.Close()
	var kept tree.Hash
	hash := hashOf(f)
	_, err = file.ReadAt(kept[:], placeOf(hash))
	return err == nil && kept == hash
}

// openCacheFile opens or makes a file beside the project's saved index.
func (p *Project) openCacheFile(suffix string) (*os.File, error) {
	if err := os.MkdirAll(p.cache, 0o700); err != nil { // as it does without a cache
		return nil, err
	}
	return os.OpenFile(p.cacheFile(p.path)+suffix, os.O_RDWR|os.O_CREATE, 0o600)
}

func hashOf[T folder.Rules | finding](value T) tree.Hash {
	encoded, _ := json.Marshal(value) // These types always encode.
	return tree.Sum(encoded)
}
