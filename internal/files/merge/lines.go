package merge

import (
	"bytes"
	"slices"
)

// A Resolution says what to do where both sides changed the same thing differently.
type Resolution int

// The resolutions. Where a side is kept, the other's changes to other lines still arrive.
const (
	Fail Resolution = iota
	Markers
	KeepSource
	KeepTarget
)

// nearLines is the most lines that can lie between two conflicts which are shown as one.
const nearLines = 3

// Lines carries the changes from base to source into target, as git merge-file does with target as
// "ours", and counts the conflicts. [Fail] writes markers too. It takes any bytes, but its memory grows
// with the number of lines: see [IsText].
func Lines(base, source, target []byte, options Options) (merged []byte, conflicts int) {
	texts := cut(base, source, target)
	m := lineMerge{differ: newDiffer(), base: texts[0], source: texts[1], target: texts[2]}
	m.findRegions(m.diff(m.base.ids, m.source.ids), m.diff(m.base.ids, m.target.ids))

	merged = make([]byte, 0, max(len(source), len(target)))
	done := 0
	for _, r := range m.regions {
		merged, done = append(merged, m.target.bytes(span{done, r.target.from})...), r.target.to
		if r.outcome == conflicting {
			conflicts++
		}
		switch {
		case r.outcome == fromSource, r.outcome == conflicting && options.OnConflict == KeepSource:
			merged = append(merged, m.source.bytes(r.source)...)
		case r.outcome == fromTarget, options.OnConflict == KeepTarget:
			merged = append(merged, m.target.bytes(r.target)...)
		default:
			merged = m.appendMarked(merged, r, options)
		}
	}
	return append(merged, m.target.bytes(span{done, len(m.target.ids)})...), conflicts
}

type outcome uint8

const (
	conflicting outcome = iota
	fromSource
	fromTarget
)

// A region is what each side made of some lines of the base.
type region struct {
	outcome        outcome
	source, target span
}

type lineMerge struct {
	*differ
	base, source, target text
	regions              []region
}

// An edits value steps through one side's hunks.
type edits struct {
	hunks []hunk
	shift int // what to add to a line of the base, before the next hunk, to find it on this side
	taken int // hunks in the present region
}

// absorb takes the next hunk into a region of the base if it touches that.
func (e *edits) absorb(base *span) bool {
	if len(e.hunks) == 0 || e.hunks[0].old.from > base.to {
		return false
	}
	h := e.hunks[0]
	base.to, e.shift, e.hunks = max(base.to, h.old.to), h.new.to-h.old.to, e.hunks[1:]
	e.taken++
	return true
}

func (m *lineMerge) findRegions(sourceHunks, targetHunks []hunk) {
	s, t := edits{hunks: sourceHunks}, edits{hunks: targetHunks}
	for len(s.hunks)+len(t.hunks) > 0 {
		next := slices.Concat(s.hunks[:min(1, len(s.hunks))], t.hunks[:min(1, len(t.hunks))])
		start := min(next[0].old.from, next[len(next)-1].old.from)
		base, r := span{start, start}, region{source: span{from: start + s.shift}, target: span{from: start + t.shift}}
		s.taken, t.taken = 0, 0
		for grew := true; grew; {
			grew = s.absorb(&base) || t.absorb(&base)
		}
		r.source.to, r.target.to = base.to+s.shift, base.to+t.shift

		switch alike := bytes.Equal(m.source.bytes(r.source), m.target.bytes(r.target)); {
		case t.taken == 0:
			r.outcome = fromSource
			m.add(r)
		case alike && s.taken+t.taken == 2 && next[0].old == next[1].old:
			// The same edit on both sides is as good as none.
		case s.taken == 0 || alike:
			r.outcome = fromTarget
			m.add(r)
		default:
			m.addConflicts(r)
		}
	}
}

// addConflicts narrows a conflict to the lines in which the sides differ from each other.
func (m *lineMerge) addConflicts(r region) {
	for _, h := range m.diff(m.target.numbers(r.target), m.source.numbers(r.source)) {
		m.add(region{
			target: span{r.target.from + h.old.from, r.target.from + h.old.to},
			source: span{r.source.from + h.new.from, r.source.from + h.new.to},
		})
	}
}

// add joins two conflicts with little between them, which are easier to read as one.
func (m *lineMerge) add(r region) {
	if n := len(m.regions); n > 0 && r.outcome == conflicting && m.regions[n-1].outcome == conflicting {
		last := &m.regions[n-1]
		between := span{last.target.to, r.target.from}
		if between.len() <= nearLines || !slices.ContainsFunc(m.target.bytes(between), isAlphanumeric) {
			last.source.to, last.target.to = r.source.to, r.target.to
			return
		}
	}
	m.regions = append(m.regions, r)
}

func isAlphanumeric(c byte) bool {
	return '0' <= c && c <= '9' || 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z'
}

func (m *lineMerge) appendMarked(out []byte, r region, options Options) []byte {
	end := "\n"
	if m.base.lineEnd(0) == "\r\n" && m.target.lineEnd(r.target.from-1) != end && m.source.lineEnd(r.source.from-1) != end {
		end = "\r\n"
	}
	for _, part := range [][]byte{
		marker("<<<<<<<", options.TargetLabel), m.target.bytes(r.target), []byte("======="),
		m.source.bytes(r.source), marker(">>>>>>>", options.SourceLabel),
	} {
		out = append(out, part...)
		if len(part) > 0 && part[len(part)-1] != '\n' {
			out = append(out, end...)
		}
	}
	return out
}

func marker(signs, label string) []byte { return bytes.TrimSpace([]byte(signs + " " + label)) }

// lineEnd returns the line end that is in use at line i, or "" if the text has none.
func (t text) lineEnd(i int) string {
	for i = min(max(i, 0), len(t.ids)-1); i >= 0; i-- {
		if line := t.line(i); bytes.HasSuffix(line, []byte("\r\n")) {
			return "\r\n"
		} else if bytes.HasSuffix(line, []byte("\n")) {
			return "\n"
		}
	}
	return ""
}
