// Package merge joins two sets of changes to a common base, by line and by folder, and writes patches.
//
// No merge drops a change of either side unless it is told which side wins, and none puts anything
// beneath a link. Time and memory are bounded for any input: what is too large to merge by line is a
// conflict, and what is too costly to compare exactly gets a coarser answer that is still right.
//
// It is written by hand because it must merge stored trees, without git and without a repository, within
// those bounds, and still break ties as git does, so that it conflicts where a user of git expects it to.
package merge

import "bytes"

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
	texts, numbers := make([]text, len(contents)), map[string]int32{}
	for i, data := range contents {
		count := bytes.Count(data, []byte{'\n'}) + 1
		t := text{data: data, starts: make([]int, 1, count+1), ids: make([]int32, 0, count)}
		for line := range bytes.Lines(data) {
			id, known := numbers[string(line)]
			if !known {
				id = int32(len(numbers))
				numbers[string(line)] = id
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
