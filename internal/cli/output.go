package cli

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"strings"
	"sync"
	"syscall"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

// streams are the standard streams, and the form in which results are printed.
type streams struct {
	stdin, stdout, stderr *os.File
	json                  bool // --json was given
	terminal              sharedTerminal
}

// show prints a result: as JSON with --json, and otherwise as render writes it. Its notices follow.
func (s *streams) show(result any, render func(w io.Writer)) error {
	defer s.notices(result)
	if s.json {
		return s.printJSON(result)
	}
	w := bufio.NewWriter(s.stdout)
	render(w)
	return w.Flush()
}

// printJSON prints a value as one line.
func (s *streams) printJSON(value any) error {
	var line bytes.Buffer
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	_, err := io.WriteString(s.stdout, escapeHidden(line.String()))
	return err
}

// escapeHidden escapes the characters that JSON allows unescaped but a terminal would obey, such as C1 controls and
// direction marks. The value stays the same.
func escapeHidden(encoded string) string {
	var out strings.Builder
	for _, r := range encoded {
		if r < unicode.MaxASCII || unicode.IsGraphic(r) {
			out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&out, `\u%04x`, unit)
		}
	}
	return out.String()
}

// note tells the user something that is not the command's result.
func (s *streams) note(format string, args ...any) {
	fmt.Fprintln(s.stderr, text.Visible(fmt.Sprintf(format, args...)))
}

// notices prints a result's notices, if it has any, to standard error.
func (s *streams) notices(result any) {
	if noted, ok := result.(interface{ Noticed() []string }); ok {
		for _, notice := range noted.Noticed() {
			s.note("%s: %s", program, notice)
		}
	}
}

// writeLine writes one line. Hidden characters and line ends in its arguments are made visible.
func writeLine(w io.Writer, format string, args ...any) {
	fmt.Fprintln(w, text.Line(fmt.Sprintf(format, args...)))
}

// writeIndented writes any text so that none of its lines can pass for one of ours.
func writeIndented(w io.Writer, indent, s string) {
	for line := range strings.Lines(s) {
		fmt.Fprintln(w, indent+text.Visible(strings.TrimSuffix(line, "\n")))
	}
}

// stamp formats a time in the user's zone, and the zero time as nothing.
func stamp(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.Local().Format(time.DateTime)
}

// writeTable writes rows in aligned columns. Each cell stays on its line, whatever it holds.
func writeTable(w io.Writer, rows [][]string) {
	var aligned strings.Builder
	table := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = text.Line(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	_ = table.Flush() // a strings.Builder does not fail
	for line := range strings.Lines(aligned.String()) {
		fmt.Fprintln(w, strings.TrimRight(line, " \n"))
	}
}

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

// writeUntrusted writes a sandbox's text: exactly to a file or pipe, and made visible to a terminal.
func writeUntrusted(f *os.File, s string) error {
	if isTerminal(f) {
		s = text.Visible(strings.ReplaceAll(s, "\r\n", "\n"))
	}
	_, err := io.WriteString(f, s)
	return err
}

// logger writes to standard error. Its handler quotes whatever is not printable.
func (s *streams) logger(level slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(s.stderr, &slog.HandlerOptions{Level: level}))
}

// stdoutClosed reports whether err only says that nobody reads standard output any more, as after head.
func (s *streams) stdoutClosed(err error) bool {
	failed, ok := errors.AsType[*fs.PathError](err)
	return ok && failed.Path == s.stdout.Name() && errors.Is(failed, syscall.EPIPE)
}

func writeChanges(w io.Writer, changes service.Changes) {
	more := changes.ChangedCount
	for _, change := range changes.Changed {
		if change.Folded {
			continue
		}
		more--
		if change.From == "" {
			writeLine(w, "%-8s  %s", change.Operation, change.Path)
		} else {
			writeLine(w, "%-8s  %s (from %s)", change.Operation, change.Path, change.From)
		}
	}
	for _, folder := range changes.IgnoredFolders {
		writeLine(w, "%-8s  %s/ (%s)", folder.Operation, folder.Path, text.Count(folder.Count, "ignored file"))
		more -= folder.Count
	}
	if more > 0 {
		writeLine(w, "and %d more", more)
	}
}

const (
	// progressDelay keeps quick work from flashing a bar.
	progressDelay    = 300 * time.Millisecond
	progressInterval = 100 * time.Millisecond

	barWidth = 20
	// barRoom is the columns that the bar and its percentage take beside the message.
	barRoom   = barWidth + 12
	eraseLine = "\r\x1b[K"
)

// A progress draws the latest state of long work on one line of a terminal.
type progress struct {
	terminal *os.File
	stopped  chan struct{}
	drawer   sync.WaitGroup

	mu              sync.Mutex
	latest          service.Progress
	begun, stopping bool
}

func newProgress(terminal *os.File) *progress {
	return &progress{terminal: terminal, stopped: make(chan struct{})}
}

// update may be called from any goroutine, and never waits for the terminal.
func (p *progress) update(state service.Progress) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.latest = state
	if !p.begun && !p.stopping {
		p.begun = true
		p.drawer.Go(p.draw)
	}
}

// stop erases the line, and nothing is drawn after it. It can be repeated.
func (p *progress) stop() {
	p.mu.Lock()
	if !p.stopping {
		p.stopping = true
		close(p.stopped)
	}
	p.mu.Unlock()
	p.drawer.Wait()
}

func (p *progress) draw() {
	if !p.pause(progressDelay) {
		return
	}
	defer fmt.Fprint(p.terminal, eraseLine)
	var bar *progressbar.ProgressBar
	var total int64
	for drawing := true; drawing; drawing = p.pause(progressInterval) {
		p.mu.Lock()
		state := p.latest
		p.mu.Unlock()
		// A bar that was full draws no more, so the next step needs a new one.
		if bar == nil || state.Total != total || bar.IsFinished() && state.Done < total {
			fmt.Fprint(p.terminal, eraseLine)
			bar, total = p.newBar(state.Total), state.Total
		}
		room := max(int(terminalSize(p.terminal).Cols)-barRoom, barWidth)
		bar.Describe(text.Shorten(text.Line(state.Message), room))
		if total > 0 {
			_ = bar.Set64(min(state.Done, total)) // a bar that cannot be drawn fails nothing
		} else {
			_ = bar.Add(1)
		}
	}
}

// pause waits, and reports whether to draw again.
func (p *progress) pause(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-p.stopped:
		return false
	}
}

func (p *progress) newBar(total int64) *progressbar.ProgressBar {
	if total <= 0 {
		total = -1 // a spinner
	}
	return progressbar.NewOptions64(total,
		progressbar.OptionSetWriter(p.terminal),
		progressbar.OptionSetWidth(barWidth),
		progressbar.OptionSetPredictTime(false),
		progressbar.OptionSetElapsedTime(false),
		progressbar.OptionSetSpinnerChangeInterval(0), // any other value starts a goroutine
	)
}
