package merge

import (
	"bytes"
	"cmp"
	"context"
	"hash/crc32"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/budget"
)

// The scores and their thresholds are git's, so that a file counts as renamed where a user of git expects it to.
const (
	fullScore     = 60000
	minScore      = fullScore / 2
	sameNameScore = fullScore * 3 / 4 // is enough to pair two files of one name without looking at the others
	chunkLength   = 64                // content is compared by line, and in pieces of this length where lines are longer
	keptMatches   = 4                 // for each added file
)

// The bounds of one search for similar content. Equal content is found without any.
const (
	maxSimilarSize  = 8 << 20   // of one file
	maxSimilarBytes = 128 << 20 // of all files that are read
	maxSimilarPairs = 1000 * 1000
	maxSimilarSteps = 1 << 29 // chunks compared: a few seconds
)

// A Rename is a deleted file or link that turned up at an added path.
type Rename struct {
	From, To   string
	Old, New   tree.Entry
	Similarity int // in percent, from 50; 100 only for equal content
}

// Delta is the rename as a change to its new path.
func (r Rename) Delta() tree.Delta { return tree.Delta{Path: r.To, Old: r.Old, New: r.New} }

// Renames finds the renames between two states, in order of their new paths. Include is as in [Options].
func Renames(ctx context.Context, objects tree.Objects, from, to tree.Hash, include func(tree.Delta) bool) ([]Rename, error) {
	deltas, err := leafChanges(ctx, objects, from, to, include)
	if err != nil {
		return nil, err
	}
	return RenamesAmong(ctx, objects, deltas)
}

// RenamesAmong pairs deleted with added paths as git does: by equal content, and then by content of which
// at least half is the same. Similar content is looked for in files of up to 8 MiB, until 128 MiB are read
// or some seconds' work is done. If the deleted files times the added ones exceed a million,
// only files of the same name are compared.
func RenamesAmong(ctx context.Context, objects tree.Objects, deltas []tree.Delta) ([]Rename, error) {
	return findRenames(ctx, objects, deltas, func(string) bool { return true })
}

// EqualRenames is [RenamesAmong] for equal content alone, and reads nothing.
func EqualRenames(deltas []tree.Delta) []Rename {
	s := newRenameSearch(deltas)
	s.pairEqual()
	return s.found
}

// leafChanges lists the included changes to files and links.
func leafChanges(ctx context.Context, src tree.Source, from, to tree.Hash, include func(tree.Delta) bool) (deltas []tree.Delta, err error) {
	err = tree.Diff(ctx, src, from, to, func(d tree.Delta) error {
		switch {
		case d.Old.IsLeaf() && d.Old.Same(d.New):
		case include != nil && !include(d):
			return fs.SkipDir
		case d.Operation() != "":
			deltas = append(deltas, d)
		}
		return nil
	})
	return deltas, err
}

// A candidate is a deleted or an added file or link.
type candidate struct {
	tree.Entry
	path   string
	paired bool
	chunks []chunk // nil until it is read
}

// A chunk says how many bytes of a file lie in the lines with one hash.
type chunk struct{ hash, bytes uint32 }

type renameSearch struct {
	ctx            context.Context
	objects        tree.Objects
	deleted, added []*candidate // not yet paired
	wanted         func(path string) bool
	unread         int64 // what is left of maxSimilarBytes
	steps          int
	found          []Rename
}

func newRenameSearch(deltas []tree.Delta) *renameSearch {
	s := &renameSearch{unread: maxSimilarBytes}
	for _, d := range deltas {
		switch d.Operation() {
		case tree.Deleted:
			s.deleted = append(s.deleted, &candidate{Entry: d.Old, path: d.Path})
		case tree.Added:
			s.added = append(s.added, &candidate{Entry: d.New, path: d.Path})
		}
	}
	if len(s.deleted) == 0 || len(s.added) == 0 {
		return &renameSearch{}
	}
	// Ties go to the first path, in git's order.
	byPath := func(a, b *candidate) int { return strings.Compare(a.path, b.path) }
	slices.SortFunc(s.deleted, byPath)
	slices.SortFunc(s.added, byPath)
	return s
}

// findRenames looks for similar content only for the deleted paths that are wanted.
func findRenames(ctx context.Context, objects tree.Objects, deltas []tree.Delta, wanted func(path string) bool) ([]Rename, error) {
	s := newRenameSearch(deltas)
	s.ctx, s.objects, s.wanted = ctx, objects, wanted
	s.pairEqual()
	release, err := budget.Take(ctx, budget.Work, s.memory())
	if err != nil {
		return nil, err
	}
	defer release()
	if err := s.pairSameNames(); err != nil {
		return nil, err
	}
	if err := s.pairSimilar(); err != nil {
		return nil, err
	}
	slices.SortFunc(s.found, func(a, b Rename) int { return strings.Compare(a.To, b.To) })
	return s.found, nil
}

func (s *renameSearch) pair(from, to *candidate, score int) {
	from.paired, to.paired = true, true
	percent := score * 100 / fullScore
	if !sameContent(from.Entry, to.Entry) {
		percent = min(percent, 99)
	}
	s.found = append(s.found, Rename{from.path, to.path, from.Entry, to.Entry, percent})
}

func (s *renameSearch) dropPaired() {
	paired := func(c *candidate) bool { return c.paired }
	s.deleted, s.added = slices.DeleteFunc(s.deleted, paired), slices.DeleteFunc(s.added, paired)
}

// pairEqual pairs equal content, and prefers a file of the same name.
func (s *renameSearch) pairEqual() {
	type key struct {
		hash         tree.Hash
		target, name string // no name stands for any
	}
	queues := map[key][]*candidate{}
	for _, c := range s.deleted {
		for _, k := range [...]key{{c.Hash, c.Target, c.Name}, {c.Hash, c.Target, ""}} {
			queues[k] = append(queues[k], c)
		}
	}
	for _, c := range s.added {
		for _, k := range [...]key{{c.Hash, c.Target, c.Name}, {c.Hash, c.Target, ""}} {
			for len(queues[k]) > 0 && queues[k][0].paired {
				queues[k] = queues[k][1:]
			}
			if len(queues[k]) > 0 {
				s.pair(queues[k][0], c, fullScore)
				break
			}
		}
	}
	s.dropPaired()
}

// pairSameNames pairs files that kept a name which no other candidate has, and most of their content.
func (s *renameSearch) pairSameNames() error {
	unique := func(list []*candidate) map[string]*candidate {
		byName := make(map[string]*candidate, len(list))
		for _, c := range list {
			if _, seen := byName[c.Name]; seen {
				byName[c.Name] = nil
			} else {
				byName[c.Name] = c
			}
		}
		return byName
	}
	deleted, added := unique(s.deleted), unique(s.added)
	for _, from := range s.deleted {
		to := added[from.Name]
		if to == nil || deleted[from.Name] == nil || !s.wanted(from.path) {
			continue
		}
		score, err := s.score(from, to)
		if err != nil {
			return err
		}
		if score >= sameNameScore {
			s.pair(from, to, score)
		}
	}
	s.dropPaired()
	return nil
}

// pairSimilar compares every deleted file with every added one, and pairs the best matches first.
func (s *renameSearch) pairSimilar() error {
	deleted := slices.DeleteFunc(s.deleted, func(c *candidate) bool { return !s.wanted(c.path) })
	if len(deleted)*len(s.added) > maxSimilarPairs {
		return nil
	}
	type match struct {
		from, to        *candidate
		score, sameName int
	}
	bestFirst := func(a, b match) int { return cmp.Or(b.score-a.score, b.sameName-a.sameName) }
	var matches []match
	for _, to := range s.added {
		var own []match
		for _, from := range deleted {
			score, err := s.score(from, to)
			if err != nil {
				return err
			}
			if score < minScore {
				continue
			}
			m := match{from: from, to: to, score: score}
			if from.Name == to.Name {
				m.sameName = 1
			}
			own = append(own, m)
		}
		slices.SortStableFunc(own, bestFirst)
		matches = append(matches, own[:min(len(own), keptMatches)]...)
	}
	slices.SortStableFunc(matches, bestFirst)
	for _, m := range matches {
		if !m.from.paired && !m.to.paired {
			s.pair(m.from, m.to, m.score)
		}
	}
	return nil
}

// score is the share of the larger file that both have. It is 0 where their sizes rule out a rename.
func (s *renameSearch) score(a, b *candidate) (int, error) {
	larger := max(a.Size, b.Size)
	if a.Kind != tree.File || b.Kind != tree.File || larger == 0 || larger > maxSimilarSize || 2*min(a.Size, b.Size) < larger {
		return 0, nil
	}
	if s.steps > maxSimilarSteps {
		return 0, nil
	}
	if err := cmp.Or(s.read(a), s.read(b), s.ctx.Err()); err != nil {
		return 0, err
	}
	s.steps += len(a.chunks) + len(b.chunks)
	var shared int64
	for x, y := a.chunks, b.chunks; len(x) > 0 && len(y) > 0; {
		switch {
		case x[0].hash < y[0].hash:
			x = x[1:]
		case x[0].hash > y[0].hash:
			y = y[1:]
		default:
			shared += int64(min(x[0].bytes, y[0].bytes))
			x, y = x[1:], y[1:]
		}
	}
	return int(shared * fullScore / larger), nil
}

// read fills in a file's chunks, in order of their hashes. Past the bound it leaves them empty.
func (s *renameSearch) read(c *candidate) error {
	if c.chunks != nil || c.Size > s.unread {
		return nil
	}
	s.unread -= c.Size
	content, err := s.objects.OpenBlob(s.ctx, c.Hash)
	if err != nil {
		return err
	}
	defer content.Close()
	data, err := io.ReadAll(io.LimitReader(content, maxSimilarSize))
	if err != nil {
		return err
	}
	if IsText(data) {
		data = bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n"))
	}
	sizes := map[uint32]uint32{}
	for line := range bytes.Lines(data) {
		for piece := range slices.Chunk(line, chunkLength) {
			sizes[crc32.ChecksumIEEE(piece)] += uint32(len(piece))
		}
	}
	c.chunks = make([]chunk, 0, len(sizes))
	for _, hash := range slices.Sorted(maps.Keys(sizes)) {
		c.chunks = append(c.chunks, chunk{hash, sizes[hash]})
	}
	return nil
}
