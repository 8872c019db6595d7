package merge

import "math/bits"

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
