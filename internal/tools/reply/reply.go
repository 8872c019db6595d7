// Package reply gives every tool's result the same form: bounded plain text that tells a model all it needs, and
// the same facts as one object under [Key] in _meta.
//
// No result sets structuredContent, since Claude Code and Codex would then show the model only that.
package reply

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

const (
	// Key is where a result's object stands in its _meta.
	Key = "sandbox-mcp/result"

	// MaxText is the most characters in a result's text.
	MaxText = 30_000

	// MaxFailure is the same for a failure, of which Claude Code shows less.
	MaxFailure = 10_000

	maxNotice  = 600
	maxNotices = 3_000
)

// Success returns a result. The notices follow the body, and survive if the body must be cut.
func Success(body string, object any, notices ...string) *mcp.CallToolResult {
	return result(compose(body, notices, MaxText), object)
}

// Failure returns the result for an error.
func Failure(err error) *mcp.CallToolResult {
	failure := service.FailureOf(err)
	failure.Message = fit(failure.Message, MaxFailure)
	failed := result(compose(fmt.Sprintf("Error (%s): %s", failure.Code, failure.Message), failure.Notices, MaxFailure), failure)
	failed.IsError = true
	return failed
}

// AddNotices appends notices to the text of a result from [Success] or [Failure].
func AddNotices(r *mcp.CallToolResult, notices []string) {
	limit := MaxText
	if r.IsError {
		limit = MaxFailure
	}
	if body, ok := r.Content[0].(mcp.TextContent); ok && len(notices) > 0 {
		r.Content[0] = mcp.NewTextContent(compose(body.Text, notices, limit))
	}
}

func result(body string, object any) *mcp.CallToolResult {
	r := mcp.NewToolResultText(body)
	r.Meta = &mcp.Meta{}
	r.Meta.SetMetaField(Key, object)
	return r
}

func compose(body string, notices []string, limit int) string {
	var notes strings.Builder
	for _, notice := range notices {
		notes.WriteString("\nNote: " + text.Shorten(notice, maxNotice))
	}
	if notes.Len() == 0 {
		return fit(body, limit)
	}
	tail := fit(notes.String(), maxNotices)
	return fit(strings.TrimSuffix(body, "\n")+"\n", limit-len(tail)) + tail
}

// fit keeps the start and the end of a text that is too long. Bytes that are not UTF-8 are replaced
// first, so that the length is the one that the client sees.
func fit(s string, limit int) string {
	const gap = "\n[… cut to fit …]\n"
	s = strings.ToValidUTF8(s, "\uFFFD")
	if utf8.RuneCountInString(s) <= limit {
		return s
	}
	half := (limit - len(gap)) / 2
	return text.Head(s, half) + gap + text.Tail(s, half)
}
