package reply_test

import (
	"errors"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/tools/reply"
)

func textOf(result *mcp.CallToolResult) string { return mcp.GetTextFromContent(result.Content[0]) }

func TestSuccess(t *testing.T) {
	result := reply.Success("done\n", 42, "one", "two")
	assert.Equal(t, "done\n\nNote: one\nNote: two", textOf(result))
	assert.Equal(t, 42, result.Meta.GetMetaField(reply.Key))
	assert.Nil(t, result.StructuredContent)
	assert.False(t, result.IsError)
}

func TestLongTextKeepsItsEndsAndItsNotices(t *testing.T) {
	for _, filler := range []string{"x", "語", "a\xff"} {
		got := textOf(reply.Success("START"+strings.Repeat(filler, 50_000)+"END", nil, "mind this", strings.Repeat("n", 50_000)))
		assert.LessOrEqual(t, utf8.RuneCountInString(got), reply.MaxText)
		assert.True(t, utf8.ValidString(got))
		for _, want := range []string{"START", "cut to fit", "END", "Note: mind this"} {
			assert.Contains(t, got, want)
		}
	}
}

func TestFailure(t *testing.T) {
	for want, err := range map[errs.Class]error{
		errs.NotFound:         errs.NotFound.Errorf("%s; do this", strings.Repeat("x", 50_000)),
		errs.Internal:         errors.New("no class"),
		errs.ApprovalRequired: &gate.ApprovalError{Approval: gate.Approval{ID: "abc"}},
	} {
		result := reply.Failure(err)
		failure := result.Meta.GetMetaField(reply.Key).(service.Failure)
		assert.True(t, result.IsError)
		assert.Equal(t, want, failure.Code)
		assert.Equal(t, want == errs.ApprovalRequired, failure.Approval == "abc")
		assert.LessOrEqual(t, utf8.RuneCountInString(textOf(result)), reply.MaxFailure)
		assert.True(t, strings.HasSuffix(textOf(result), err.Error()[len(err.Error())-7:]))
	}
}
