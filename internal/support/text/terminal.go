package text

import (
	"fmt"
	"regexp"
	"strings"
	"sync"
)

// terminalCode matches the sequences of ECMA-48, and a character that a backspace strikes over. None spans a line's end.
var terminalCode = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`\x1b\[[0-?]*[ -/]*[@-~]` + // colours and cursor moves
		`|\x1b[\]PX^_][^\a\x1b\n]*(?:\a|\x1b\\)` + // titles, links and other strings
		`|\x1b[ -/]*[0-~]|[^\x00-\x1f]\x08|[\a\x08\x0e\x0f\x1b]`)
})

// lineErasers are the usual ways in which a spinner or a progress bar wipes its line.
var lineErasers = []string{"\r\x1b[K", "\r\x1b[0K", "\x1b[1G\x1b[K", "\x1b[1G\x1b[0K", "\x1b[2K"}

// Plain returns a program's output without colours and other terminal codes, and with as many lines as before.
// What the program erased is gone. Of a line that it wrote over, the last version stays, after a count of the others.
func Plain(output string) string {
	const controls = "\x1b\r\a\b\x0e\x0f"
	if !strings.ContainsAny(output, controls) {
		return output
	}
	var plain strings.Builder
	for line := range strings.Lines(output) {
		if !strings.ContainsAny(strings.TrimSuffix(line, "\r\n"), controls) { // CRLF alone may be a file's content.
			plain.WriteString(line)
			continue
		}
		line, ended := strings.CutSuffix(line, "\n")
		for _, eraser := range lineErasers {
			if i := strings.LastIndex(line, eraser); i >= 0 {
				line = line[i+len(eraser):]
			}
		}
		versions := strings.FieldsFunc(terminalCode().ReplaceAllString(line, ""), func(r rune) bool { return r == '\r' })
		if len(versions) > 1 {
			fmt.Fprintf(&plain, "[%d overwritten] ", len(versions)-1)
		}
		if len(versions) > 0 {
			plain.WriteString(versions[len(versions)-1])
		}
		if ended {
			plain.WriteByte('\n')
		}
	}
	return plain.String()
}
