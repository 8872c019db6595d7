// Package merge joins two sets of changes to a common base, by line and by folder, and writes patches.
//
// No merge drops a change of either side unless it is told which side wins, and none puts anything
// beneath a link. Time and memory are bounded for any input: what is too large to merge by line is a
// conflict, and what is too costly to compare exactly gets a coarser answer that is still right.
//
// It is written by hand because it must merge stored trees, without git and without a repository, within
// those bounds, and still break ties as git does, so that it conflicts where a user of git expects it to.
package merge

import (
	"bytes"
	"math"
	"math/bits"
	"slices"
	"unsafe"
)

// Many shortest edit scripts can describe one change, and the choice decides whether two changes touch.
// The steps here break ties as git's do, so that a merge conflicts where a user of git expects it to.

const (
	// diffBudget bounds the steps of all the comparisons for one file: about a second.
	diffBudget = 1 << 28
	// A line is common if the other side has it about as often as the root of the length, or this often.
	maxRare = 1024
	// commonWindow is how far around a common line its neighbours are looked at.
	commonWindow = 100
)

// A hunk says that some old lines became some new ones.
type hunk struct{ old, new span }

// A differ compares lists of line numbers. Once its budget is spent, it calls whole ranges changed.
type differ struct{ budget int }

func newDiffer() *differ { return &differ{budget: diffBudget} }

// A side is one list and which of its lines have no partner in the other.
type side struct {
	ids     []int32
	changed []bool
}

func (s *side) isChanged(i int) bool { return i >= 0 && i < len(s.changed) && s.changed[i] }

func (d *differ) diff(from, to []int32) []hunk {
	a, b := &side{from, make([]bool, len(from))}, &side{to, make([]bool, len(to))}
	head, tail, shorter := 0, 0, min(len(from), len(to))
	for head < shorter && from[head] == to[head] {
		head++
	}
	for head+tail < shorter && from[len(from)-1-tail] == to[len(to)-1-tail] {
		tail++
	}
	d.align(a.candidates(span{head, len(from) - tail}, to), b.candidates(span{head, len(to) - tail}, from))
	a.slide(b)
	b.slide(a)

	var hunks []hunk
	for x, y := a.runFrom(0), b.runFrom(0); ; x, y = a.runFrom(x.to+1), b.runFrom(y.to+1) {
		if x.len()+y.len() > 0 {
			hunks = append(hunks, hunk{x, y})
		}
		if x.to == len(from) {
			return hunks
		}
	}
}

// How often a line occurs on the other side.
const (
	absent = iota
	rare
	common
)

// candidates marks the lines that cannot or should not be matched, and returns the others.
func (s *side) candidates(within span, other []int32) sequence {
	counts := make(map[int32]int32, within.len())
	for _, id := range s.ids[within.from:within.to] {
		counts[id] = 0
	}
	for _, id := range other {
		if n, ok := counts[id]; ok {
			counts[id] = n + 1
		}
	}
	often := int32(min(roughRoot(len(s.ids)), maxRare))
	kinds := make([]uint8, within.len())
	for i := range kinds {
		if n := counts[s.ids[within.from+i]]; n >= often {
			kinds[i] = common
		} else if n > 0 {
			kinds[i] = rare
		}
	}
	kept := sequence{side: s}
	for i, kind := range kinds {
		at := within.from + i
		if kind == absent || kind == common && amidNewLines(kinds, i) {
			s.changed[at] = true
		} else {
			kept.ids, kept.lines = append(kept.ids, s.ids[at]), append(kept.lines, int32(at))
		}
	}
	return kept
}

// roughRoot is a power of two just above the square root of n.
func roughRoot(n int) int { return 1 << ((bits.Len(uint(n)) + 1) / 2) }

// amidNewLines reports whether a common line, such as a blank one, stands in a block that is mostly new.
// Matching it there would only cut the block in two.
func amidNewLines(kinds []uint8, at int) bool {
	fresh, commons := 0, 2
	for _, step := range [...]int{-1, 1} {
		before := fresh
		for i := at + step; i >= 0 && i < len(kinds) && (i-at)*step <= commonWindow && kinds[i] != rare; i += step {
			if kinds[i] == absent {
				fresh++
			} else {
				commons++
			}
		}
		if fresh == before {
			return false
		}
	}
	return fresh > 3*commons
}

// runFrom returns the changed lines that start at i. Both sides have equally many such runs, counting
// the empty ones, because one lies between any two matched lines.
func (s *side) runFrom(i int) span {
	run := span{i, i}
	for s.isChanged(run.to) {
		run.to++
	}
	return run
}

func (s *side) runUpTo(i int) span {
	run := span{i, i}
	for s.isChanged(run.from - 1) {
		run.from--
	}
	return run
}

// slide moves each run of changed lines as far down as equal lines let it go, joining any that it
// meets, or else to the lowest place where it faces a change on the other side.
func (s *side) slide(other *side) {
	for c := (cursor{s, other, s.runFrom(0), other.runFrom(0)}); ; {
		if c.run.len() > 0 {
			c.slideToRest()
		}
		if c.run.to == len(s.ids) {
			return
		}
		c.run, c.facing = s.runFrom(c.run.to+1), other.runFrom(c.facing.to+1)
	}
}

// A cursor is a run of changed lines, and the run that it faces.
type cursor struct {
	own, other  *side
	run, facing span
}

func (c *cursor) slideToRest() {
	faced := false
	for size := 0; size != c.run.len(); {
		size = c.run.len()
		for moved := true; moved; {
			moved = c.up()
		}
		faced = c.facing.len() > 0
		for c.down() {
			faced = faced || c.facing.len() > 0
		}
	}
	for faced && c.facing.len() == 0 {
		faced = c.up()
	}
}

func (c *cursor) up() bool {
	s, run := c.own, c.run
	if run.from == 0 || s.ids[run.from-1] != s.ids[run.to-1] {
		return false
	}
	s.changed[run.from-1], s.changed[run.to-1] = true, false
	c.run, c.facing = span{s.runUpTo(run.from).from, run.to - 1}, c.other.runUpTo(c.facing.from-1)
	return true
}

func (c *cursor) down() bool {
	s, run := c.own, c.run
	if run.to == len(s.ids) || s.ids[run.from] != s.ids[run.to] {
		return false
	}
	s.changed[run.from], s.changed[run.to] = false, true
	c.run, c.facing = span{run.from + 1, s.runFrom(run.to).to}, c.other.runFrom(c.facing.to+1)
	return true
}

const (
	// maxText and maxLines bound the content that is handled by line.
	maxText  = 32 << 20
	maxLines = 1 << 20
	// sniffLength is how far git looks for a NUL before it takes content for text.
	sniffLength = 8000
)

// IsText reports whether data can be merged by line.
func IsText(data []byte) bool {
	return len(data) <= maxText && bytes.IndexByte(data[:min(len(data), sniffLength)], 0) < 0 &&
		bytes.Count(data, []byte{'\n'}) <= maxLines
}

// A text is content cut into lines, each with its line end.
type text struct {
	data   []byte
	starts []int   // of each line, and then the end of data
	ids    []int32 // equal for equal lines
}

// cut splits contents into lines that share one numbering.
func cut(contents ...[]byte) []text {
	texts, counts := make([]text, len(contents)), make([]int, len(contents))
	for i, data := range contents {
		counts[i] = bytes.Count(data, []byte{'\n'}) + 1
	}
	numbers := make(map[string]int32, slices.Max(counts))
	for i, data := range contents {
		t := text{data: data, starts: make([]int, 1, counts[i]+1), ids: make([]int32, 0, counts[i])}
		for line := range bytes.Lines(data) {
			key := unsafe.String(&line[0], len(line)) // A copy would double the memory, and the content never changes.
			id, known := numbers[key]
			if !known {
				id = int32(len(numbers))
				numbers[key] = id
			}
			t.ids, t.starts = append(t.ids, id), append(t.starts, t.starts[len(t.ids)]+len(line))
		}
		texts[i] = t
	}
	return texts
}

// A span is the lines from one up to, but without, another.
type span struct{ from, to int }

func (s span) len() int { return s.to - s.from }

func (t text) bytes(s span) []byte    { return t.data[t.starts[s.from]:t.starts[s.to]] }
func (t text) line(i int) []byte      { return t.bytes(span{i, i + 1}) }
func (t text) numbers(s span) []int32 { return t.ids[s.from:s.to] }

// minExactCost is the least number of edits for which a search looks before it settles for a good cut.
const minExactCost = 256

// A sequence is the lines of a side that are worth matching.
type sequence struct {
	side  *side
	ids   []int32
	lines []int32 // the place of each in its side
}

func (s sequence) markChanged(r span) {
	for _, line := range s.lines[r.from:r.to] {
		s.side.changed[line] = true
	}
}

// A search is Myers' algorithm in linear space: it walks the edit graph from both corners, cuts the
// problem where the walks meet, and repeats. A point (x, y) lies on the diagonal x-y.
type search struct {
	*differ
	a, b           sequence
	ahead, behind  frontier
	affordableCost int
}

// A frontier holds the furthest x that a walk has reached on every second diagonal from low to high.
type frontier struct {
	reach     []int32
	zero      int // the place of diagonal 0 in reach
	low, high int
}

func (f *frontier) at(diagonal int) int   { return int(f.reach[f.zero+diagonal]) }
func (f *frontier) set(diagonal, x int)   { f.reach[f.zero+diagonal] = int32(x) }
func (f *frontier) has(diagonal int) bool { return f.low <= diagonal && diagonal <= f.high }

func (f *frontier) start(x, y int) {
	f.low, f.high = x-y, x-y
	f.set(x-y, x)
}

// widen allows for one more edit, and fences the new ends with a value that is never chosen.
func (f *frontier) widen(xs, ys span, fence int) {
	if f.low > xs.from-ys.to {
		f.low--
		f.set(f.low-1, fence)
	} else {
		f.low++
	}
	if f.high < xs.to-ys.from {
		f.high++
		f.set(f.high+1, fence)
	} else {
		f.high--
	}
}

// align marks the lines of a and b that are in no common subsequence.
func (d *differ) align(a, b sequence) {
	diagonals := len(a.ids) + len(b.ids) + 3
	s := search{
		differ: d, a: a, b: b, affordableCost: max(minExactCost, roughRoot(diagonals)),
		ahead:  frontier{reach: make([]int32, diagonals), zero: len(b.ids) + 1},
		behind: frontier{reach: make([]int32, diagonals), zero: len(b.ids) + 1},
	}
	s.compare(span{0, len(a.ids)}, span{0, len(b.ids)})
}

func (s *search) compare(xs, ys span) {
	a, b := s.a.ids, s.b.ids
	for xs.len() > 0 && ys.len() > 0 && a[xs.from] == b[ys.from] {
		xs.from, ys.from = xs.from+1, ys.from+1
	}
	for xs.len() > 0 && ys.len() > 0 && a[xs.to-1] == b[ys.to-1] {
		xs.to, ys.to = xs.to-1, ys.to-1
	}
	if xs.len() == 0 || ys.len() == 0 || s.budget <= 0 {
		s.a.markChanged(xs)
		s.b.markChanged(ys)
		return
	}
	x, y := s.middle(xs, ys)
	s.compare(span{xs.from, x}, span{ys.from, y})
	s.compare(span{x, xs.to}, span{y, ys.to})
}

// middle returns a point on a shortest path, or past the affordable cost on a promising one.
func (s *search) middle(xs, ys span) (x, y int) {
	s.ahead.start(xs.from, ys.from)
	s.behind.start(xs.to, ys.to)
	// The walks can meet only on the step that puts both on diagonals of the same parity.
	meetAhead := (xs.len()-ys.len())%2 != 0
	for cost := 0; cost < s.affordableCost && s.budget > 0; cost++ {
		if x, y, met := s.forward(xs, ys, meetAhead); met {
			return x, y
		}
		if x, y, met := s.backward(xs, ys, !meetAhead); met {
			return x, y
		}
	}
	return s.furthest(xs, ys)
}

func (s *search) forward(xs, ys span, mayMeet bool) (x, y int, met bool) {
	f := &s.ahead
	f.widen(xs, ys, -1)
	for k := f.high; k >= f.low; k -= 2 {
		from := max(f.at(k-1)+1, f.at(k+1))
		for x, y = from, from-k; x < xs.to && y < ys.to && s.a.ids[x] == s.b.ids[y]; {
			x, y = x+1, y+1
		}
		s.budget -= 1 + x - from
		f.set(k, x)
		if mayMeet && s.behind.has(k) && s.behind.at(k) <= x {
			return x, y, true
		}
	}
	return 0, 0, false
}

func (s *search) backward(xs, ys span, mayMeet bool) (x, y int, met bool) {
	f := &s.behind
	f.widen(xs, ys, math.MaxInt32)
	for k := f.high; k >= f.low; k -= 2 {
		from := min(f.at(k-1), f.at(k+1)-1)
		for x, y = from, from-k; x > xs.from && y > ys.from && s.a.ids[x-1] == s.b.ids[y-1]; {
			x, y = x-1, y-1
		}
		s.budget -= 1 + from - x
		f.set(k, x)
		if mayMeet && s.ahead.has(k) && x <= s.ahead.at(k) {
			return x, y, true
		}
	}
	return 0, 0, false
}

// furthest returns the point that either walk has carried furthest from its corner.
func (s *search) furthest(xs, ys span) (bestX, bestY int) {
	best := -1
	for k := s.behind.high; k >= s.behind.low; k -= 2 {
		x := max(s.behind.at(k), xs.from, ys.from+k)
		if gone := xs.to - x + ys.to - (x - k); gone > best {
			best, bestX, bestY = gone, x, x-k
		}
	}
	for k := s.ahead.high; k >= s.ahead.low; k -= 2 {
		x := min(s.ahead.at(k), xs.to, ys.to+k)
		if gone := x - xs.from + x - k - ys.from; gone > best {
			best, bestX, bestY = gone, x, x-k
		}
	}
	return bestX, bestY
}
