package output

import (
	"bytes"
	"context"
	"fmt"
	"iter"
	"regexp"
	"strings"

	"sandbox-mcp/internal/support/text"
)

// maxPiece bounds the memory that one endless line takes.
const maxPiece = 1 << 20

// A piece is a line, or a part of one that is very long or borders on dropped output.
type piece struct {
	number  int
	start   int64
	text    []byte // valid until the next piece
	dropped int64  // bytes that were not kept, just before it
}

// pieces yields what is kept between two offsets.
func (l *Log) pieces(ctx context.Context, stream Stream, from, to int64) iter.Seq[piece] {
	return func(yield func(piece) bool) {
		var buffer []byte
		current := piece{start: from}
		emit := func() bool {
			more := len(current.text) == 0 || yield(current)
			current = piece{start: current.start + int64(len(current.text)), text: current.text[:0]}
			return more
		}
		for from < to && ctx.Err() == nil {
			var at position
			at, buffer = l.chunk(stream, from, buffer)
			if at.offset >= to {
				break
			}
			if at.offset > from {
				current.text = current.text[:len(dropSplitEnd(string(current.text)))]
				if !emit() {
					return
				}
				current.start, current.dropped, from = at.offset, at.offset-from, at.offset
			}
			data := buffer[from-at.offset : min(int64(len(buffer)), to-at.offset)]
			number := at.after(buffer[:from-at.offset]).line + 1
			from += int64(len(data))
			for line := range bytes.Lines(data) {
				current.number, current.text = number, append(current.text, line...)
				number++
				if (line[len(line)-1] == '\n' || len(current.text) >= maxPiece) && !emit() {
					return
				}
			}
		}
		emit()
	}
}

// matches tries the line as it was printed, and as a model is shown it, without terminal codes.
func (p piece) matches(pattern *regexp.Regexp) bool {
	line := bytes.TrimRight(p.text, "\r\n")
	return pattern.Match(line) || bytes.ContainsAny(line, "\x1b\r\b") && pattern.MatchString(text.Plain(string(line)))
}

// Find reports whether a line after the mark matches. It moves the mark past the complete lines that do not.
func (l *Log) Find(ctx context.Context, mark *Mark, pattern *regexp.Regexp) bool {
	for stream, end := range l.End() {
		for p := range l.pieces(ctx, Stream(stream), mark[stream], end) {
			if p.matches(pattern) {
				return true
			}
			mark[stream] = p.start
		}
	}
	return false
}

// A Query selects lines from each stream.
type Query struct {
	Offset  int // the first line to look at, from 1
	Limit   int // zero is as many as fit
	Pattern *regexp.Regexp
	Budget  int // bytes, for both streams
}

// A Page is the lines of one stream that a [Query] selected.
type Page struct {
	Text    string
	Numbers []int // with a pattern, of each line
	Next    int   // the first selected line that is left out, or zero
	Cut     bool  // a line was shortened, or some were not kept
}

// Pages answers a query.
func (l *Log) Pages(ctx context.Context, query Query) (stdout, stderr Page) {
	end := l.End()
	budget := query.Budget
	query.Budget = int(share(end, budget)[Stderr])
	stderr = l.page(ctx, Stderr, end[Stderr], query)
	query.Budget = budget - len(stderr.Text)
	return l.page(ctx, Stdout, end[Stdout], query), stderr
}

func (l *Log) page(ctx context.Context, stream Stream, end int64, query Query) Page {
	var page Page
	var lines strings.Builder
	count, last := 0, 0
	for p := range l.pieces(ctx, stream, l.seekLine(stream, query.Offset), end) {
		if p.number < query.Offset {
			continue
		}
		page.Cut = page.Cut || p.dropped > 0
		line, ok := query.render(p)
		if !ok || p.number == last {
			continue
		}
		if count > 0 && (count == query.Limit || lines.Len()+len(line) > query.Budget) {
			page.Next = p.number
			break
		}
		if len(line) > query.Budget {
			line, page.Cut = query.shorten(line), true
		}
		if count > 0 && !strings.HasSuffix(lines.String(), "\n") {
			lines.WriteByte('\n')
		}
		lines.WriteString(line)
		count, last = count+1, p.number
		if query.Pattern != nil {
			page.Numbers = append(page.Numbers, p.number)
		}
	}
	page.Text = lines.String()
	return page
}

func (q Query) render(p piece) (string, bool) {
	switch {
	case q.Pattern != nil && !p.matches(q.Pattern):
		return "", false
	case p.dropped == 0:
		return string(p.text), true
	case q.Pattern != nil:
		return dropSplitStart(string(p.text)), true
	}
	return fmt.Sprintf("[... %d bytes were not kept ...]\n%s", p.dropped, dropSplitStart(string(p.text))), true
}

// shorten keeps the start of a line, or the part around its match.
func (q Query) shorten(line string) string {
	room, prefix := max(q.Budget-markerRoom, 0), ""
	if q.Pattern != nil {
		if at := q.Pattern.FindStringIndex(strings.TrimRight(line, "\r\n")); at != nil && at[1] > room {
			line, prefix = dropSplitStart(line[max(at[0]-lineSlack, 0):]), "[...] "
		}
	}
	if len(line) <= room {
		return prefix + line
	}
	return prefix + dropSplitEnd(line[:room]) + " [... the line goes on ...]\n"
}
