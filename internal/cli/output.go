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
	"syscall"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"

	"golang.org/x/term"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

// streams are the standard streams, and the form in which results are printed.
type streams struct {
	stdin, stdout, stderr *os.File
	json                  bool // --json was given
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
	for _, change := range changes.Changed {
		if change.From == "" {
			writeLine(w, "%-8s  %s", change.Operation, change.Path)
		} else {
			writeLine(w, "%-8s  %s (from %s)", change.Operation, change.Path, change.From)
		}
	}
	if more := changes.ChangedCount - len(changes.Changed); more > 0 {
		writeLine(w, "and %d more", more)
	}
}
