package output

import (
	"fmt"
	"strings"
	"unicode/utf8"
)

const (
	markerRoom = 64  // for the line that says what is left out
	lineSlack  = 200 // how far a cut moves to fall between lines
)

// Excerpt returns both streams in about budget bytes: whole if they fit, and else their starts and ends.
// While more may come, a character that has only half arrived is left out.
func (l *Log) Excerpt(budget int, more bool) (stdout, stderr string, truncated bool) {
	end := l.End()
	shares := share(end, budget)
	var texts [2]string
	for stream, size := range end {
		texts[stream] = l.excerpt(Stream(stream), size, shares[stream])
		if more {
			texts[stream] = dropSplitEnd(texts[stream])
		}
		truncated = truncated || size > shares[stream]
	}
	return texts[Stdout], texts[Stderr], truncated || l.dropped()
}

// share gives each stream half of the budget, and what the other does not need.
func share(sizes Mark, budget int) [2]int64 {
	total := int64(budget)
	second := min(sizes[Stderr], max(total/2, total-sizes[Stdout]))
	return [2]int64{total - second, second}
}

func (l *Log) dropped() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range l.streams {
		if r := &l.streams[i]; int64(len(r.head)+len(r.blocks)*blockSize) < r.tailStart.offset {
			return true
		}
	}
	return false
}

func (l *Log) excerpt(stream Stream, size, budget int64) string {
	if size <= budget {
		if whole := l.span(stream, 0, size, false); int64(len(whole)) == size {
			return whole
		}
		budget = size
	}
	half := max(budget-markerRoom, 0) / 2
	head := dropSplitEnd(l.span(stream, 0, half, false))
	if i := strings.LastIndexByte(head, '\n'); i >= 0 && len(head)-i <= lineSlack {
		head = head[:i+1]
	}
	tail := dropSplitStart(l.span(stream, size-half, size, true))
	if i := strings.IndexByte(tail, '\n'); i >= 0 && i < lineSlack && i+1 < len(tail) {
		tail = tail[i+1:]
	}
	marker := fmt.Sprintf("[... %d bytes left out ...]\n", size-int64(len(head)+len(tail)))
	if !strings.HasSuffix(head, "\n") {
		marker = "\n" + marker
	}
	return head + marker + tail
}

// span returns the first unbroken run of kept bytes between two offsets, or the last one.
func (l *Log) span(stream Stream, from, to int64, last bool) string {
	var run strings.Builder
	var buffer []byte
	for from < to {
		var start position
		start, buffer = l.chunk(stream, from, buffer)
		if start.offset > from {
			if !last {
				break
			}
			run.Reset()
			from = start.offset
		}
		if end := min(to, start.offset+int64(len(buffer))); from < end {
			run.Write(buffer[from-start.offset : end-start.offset])
			from = end
		}
	}
	return run.String()
}

func dropSplitEnd(s string) string {
	for i := len(s) - 1; i >= max(0, len(s)-utf8.UTFMax+1); i-- {
		if utf8.RuneStart(s[i]) {
			if !utf8.FullRuneInString(s[i:]) {
				return s[:i]
			}
			break
		}
	}
	return s
}

func dropSplitStart(s string) string {
	for i := 1; i < utf8.UTFMax && s != "" && !utf8.RuneStart(s[0]); i++ {
		s = s[1:]
	}
	return s
}
