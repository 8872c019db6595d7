package e2e

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/require"
)

// A Result is the object of any tool. It shares no type with the product, so that a test holds the
// names that programs rely on.
type Result struct {
	Raw    *mcp.CallToolResult `json:"-"`
	Text   string              `json:"-"`
	Failed bool                `json:"-"`

	Code      string   `json:"code"`
	Approval  string   `json:"approval"`
	Conflicts []string `json:"conflicts"`
	Notices   []string `json:"notices"`

	ExitCode  *int   `json:"exit_code"`
	Stdout    string `json:"stdout"`
	Stderr    string `json:"stderr"`
	Truncated bool   `json:"truncated"`
	TimedOut  bool   `json:"timed_out"`
	Running   bool   `json:"running"`
	Process   string `json:"process"`
	// Processes is a list from the process tool, and a count from the sandbox tool.
	Processes json.RawMessage `json:"processes"`
	Approvals []struct {
		Host     string `json:"host"`
		Port     int    `json:"port"`
		Approval string `json:"approval"`
		ID       string `json:"id"`
	} `json:"approvals"`

	Changed []struct {
		Path      string `json:"path"`
		Operation string `json:"operation"`
	} `json:"changed"`
	ChangedCount int    `json:"changed_count"`
	Checkpoint   string `json:"checkpoint"`
	Undo         string `json:"undo"`
	Patch        string `json:"patch"`
	Checkpoints  []struct {
		ID      string `json:"id"`
		Parent  string `json:"parent"`
		Label   string `json:"label"`
		Reason  string `json:"reason"`
		Summary string `json:"summary"`
	} `json:"checkpoints"`

	Kind       string `json:"kind"`
	Content    string `json:"content"`
	Size       int64  `json:"size"`
	Mode       string `json:"mode"`
	NextOffset int    `json:"next_offset"`
	Entries    []struct {
		Name string `json:"name"`
		Kind string `json:"kind"`
	} `json:"entries"`
	Operation    string   `json:"operation"`
	Replacements int      `json:"replacements"`
	Paths        []string `json:"paths"`
	Matches      []Match  `json:"matches"`

	Name      string   `json:"name"`
	Key       string   `json:"key"`
	Provider  string   `json:"provider"`
	Status    string   `json:"status"`
	Sandboxes []Result `json:"sandboxes"`
	URL       string   `json:"url"`
}

// A Match is a line that a search found.
type Match struct {
	Path string `json:"path"`
	Line int    `json:"line"`
	Text string `json:"text"`
}

// Parse reads a tool's result, and checks what holds for all of them.
func Parse(t testing.TB, raw *mcp.CallToolResult) Result {
	t.Helper()
	const key, maxText = "sandbox-mcp/result", 30_000
	result := Result{Raw: raw, Failed: raw.IsError}
	var texts []string
	for _, content := range raw.Content {
		if block, ok := content.(mcp.TextContent); ok {
			texts = append(texts, block.Text)
		}
	}
	result.Text = strings.Join(texts, "\n")
	require.NotEmpty(t, result.Text)
	require.LessOrEqual(t, len([]rune(result.Text)), maxText)
	require.Nil(t, raw.StructuredContent)
	require.NotNil(t, raw.Meta.GetMetaField(key), "no object beside: %s", result.Text)
	object, err := json.Marshal(raw.Meta.GetMetaField(key))
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(object, &result))
	return result
}

// Changes maps each changed path to its operation.
func (r Result) Changes() map[string]string {
	changes := map[string]string{}
	for _, change := range r.Changed {
		changes[change.Path] = change.Operation
	}
	return changes
}

// Refused requires a failure with this code, whose text has each of the words.
func (r Result) Refused(t testing.TB, code string, words ...string) Result {
	t.Helper()
	require.True(t, r.Failed, "expected %s, got: %s", code, r.Text)
	require.Equal(t, code, r.Code, r.Text)
	for _, word := range words {
		require.Contains(t, r.Text, word)
	}
	return r
}
