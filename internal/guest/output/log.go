// Package output keeps what processes print, within bounds for each and for all together.
//
// Short output stays in memory. Longer output goes to a file without a name, so that none is left
// behind by a crash. Past a bound, or on a full disk, the middle is dropped and the start and end stay.
package output

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"sort"
	"strings"
	"sync"
	"sync/atomic"
	"unicode/utf8"

	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
)

// A Stream is one of a process's two outputs.
type Stream int

// The streams.
const (
	Stdout Stream = iota
	Stderr
)

const (
	blockSize = 64 << 10

	// A stream's first and last block are in memory.
	maxLogBlocks   = wire.MaxOutput/blockSize - 2
	maxStoreBlocks = 4 * maxLogBlocks
)

// A Store bounds the disk use of its logs.
type Store struct {
	dir    string
	blocks atomic.Int64
	most   atomic.Int64 // blocks
}

// NewStore returns a store that keeps long output in dir.
func NewStore(dir string) *Store {
	s := &Store{dir: dir}
	s.most.Store(maxStoreBlocks)
	return s
}

// Limit sets the bytes that the logs may take together, if that is less than usual.
func (s *Store) Limit(bytes int64) { s.most.Store(min(bytes/blockSize, maxStoreBlocks)) }

// NearlyFull reports whether less than a quarter is left, which is usually the full size of one log.
func (s *Store) NearlyFull() bool { return s.blocks.Load() > s.most.Load()*3/4 }

// NewLog returns an empty log.
func (s *Store) NewLog() *Log { return &Log{store: s} }

// A Log is the output of one process. It is safe for concurrent use.
type Log struct {
	store *Store

	mu      sync.Mutex
	streams [2]streamLog
	file    *os.File
	slots   int // blocks that the file has room for
	closed  bool
	changed chan struct{}
}

// A position is a place in everything that a stream has printed, kept or not.
type position struct {
	offset int64
	line   int // newlines before it
}

func (p position) after(data []byte) position {
	return position{p.offset + int64(len(data)), p.line + bytes.Count(data, []byte{'\n'})}
}

// A streamLog is what is kept of one stream: its start and end in memory, and blocks in the file between them.
type streamLog struct {
	head      []byte // empty until the tail first overflows
	blocks    []block
	cut       int // how many blocks come before the dropped middle
	tail      []byte
	tailStart position
}

type block struct {
	start position
	slot  int
}

func (r *streamLog) size() int64 { return r.tailStart.offset + int64(len(r.tail)) }

// Append adds to a stream.
func (l *Log) Append(stream Stream, data []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r := &l.streams[stream]
	for len(data) > 0 {
		if len(r.tail) == 2*blockSize {
			l.shift(r)
		}
		n := min(len(data), 2*blockSize-len(r.tail))
		r.tail, data = append(r.tail, data[:n]...), data[n:]
	}
	if l.changed != nil {
		close(l.changed)
		l.changed = nil
	}
}

// InMemory returns the bytes of memory that the output takes.
func (l *Log) InMemory() (size int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range l.streams {
		size += cap(l.streams[i].head) + cap(l.streams[i].tail)
	}
	return size
}

// shift moves the older half of a full tail out.
func (l *Log) shift(r *streamLog) {
	data := r.tail[:blockSize]
	if r.head == nil {
		r.head = slices.Clone(data)
	} else if slot, ok := l.spill(r, data); ok {
		r.blocks = append(r.blocks, block{r.tailStart, slot})
	}
	r.tailStart = r.tailStart.after(data)
	r.tail = append(r.tail[:0], r.tail[blockSize:]...)
}

// spill writes a block to the file. When the file may not grow, it reuses a block from the middle of the longer stream.
func (l *Log) spill(r *streamLog, data []byte) (slot int, ok bool) {
	threads.Disk.Enter()
	defer threads.Disk.Leave()
	if l.closed || (l.file == nil && !l.createFile()) {
		return 0, false
	}
	if l.slots < maxLogBlocks {
		if l.store.blocks.Add(1) <= l.store.most.Load() && l.writeSlot(l.slots, data) {
			l.slots++
			return l.slots - 1, true
		}
		l.store.blocks.Add(-1)
	}
	for i := range l.streams {
		if len(l.streams[i].blocks) > len(r.blocks) {
			r = &l.streams[i]
		}
	}
	if len(r.blocks) == 0 {
		return 0, false
	}
	slot = r.dropMiddle()
	return slot, l.writeSlot(slot, data)
}

func (l *Log) createFile() bool {
	file, err := os.CreateTemp(l.store.dir, "output-")
	if err != nil {
		return false
	}
	_ = os.Remove(file.Name())
	l.file = file
	return true
}

func (l *Log) writeSlot(slot int, data []byte) bool {
	_, err := l.file.WriteAt(data, int64(slot)*blockSize)
	return err == nil
}

func (l *Log) readSlot(slot int, buffer []byte) bool {
	threads.Disk.Enter()
	defer threads.Disk.Leave()
	_, err := l.file.ReadAt(buffer, int64(slot)*blockSize)
	return err == nil
}

// dropMiddle widens the gap by a block, from the side that is longer.
func (r *streamLog) dropMiddle() (slot int) {
	if r.cut == 0 {
		r.cut = len(r.blocks) / 2
	} else if r.cut > len(r.blocks)-r.cut {
		r.cut--
	}
	slot = r.blocks[r.cut].slot
	r.blocks = slices.Delete(r.blocks, r.cut, r.cut+1)
	return slot
}

// chunk reads into buffer the kept piece that holds offset, or else the next one.
func (l *Log) chunk(stream Stream, offset int64, buffer []byte) (position, []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r := &l.streams[stream]
	if offset < int64(len(r.head)) {
		return position{}, append(buffer[:0], r.head...)
	}
	first := sort.Search(len(r.blocks), func(i int) bool { return r.blocks[i].start.offset+blockSize > offset })
	for _, b := range r.blocks[first:] {
		buffer = slices.Grow(buffer[:0], blockSize)[:blockSize]
		if l.readSlot(b.slot, buffer) {
			return b.start, buffer
		}
	}
	return r.tailStart, append(buffer[:0], r.tail...)
}

// seekLine returns the start of a kept piece that lies before the line of this number.
func (l *Log) seekLine(stream Stream, number int) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	blocks := l.streams[stream].blocks
	if i := sort.Search(len(blocks), func(i int) bool { return blocks[i].start.line+1 >= number }); i > 0 {
		return blocks[i-1].start.offset
	}
	return 0
}

// A Mark is an offset in each stream.
type Mark [2]int64

// End returns how much each stream has printed.
func (l *Log) End() Mark {
	l.mu.Lock()
	defer l.mu.Unlock()
	return Mark{l.streams[Stdout].size(), l.streams[Stderr].size()}
}

// Changed returns a channel that the next Append closes.
func (l *Log) Changed() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.changed == nil {
		l.changed = make(chan struct{})
	}
	return l.changed
}

// OnDisk reports whether Close would free room in the store.
func (l *Log) OnDisk() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.slots > 0
}

// Close gives up the part on disk. The log stays usable, and keeps only its start and end.
func (l *Log) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.file != nil {
		threads.Disk.Do(func() { _ = l.file.Close() })
	}
	l.store.blocks.Add(-int64(l.slots))
	l.file, l.slots, l.closed = nil, 0, true
	l.streams[Stdout].blocks, l.streams[Stderr].blocks = nil, nil
}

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
