package merge

import "math"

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
