package clients

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// finalAnswer is what the model says when its script has ended.
const finalAnswer = "stand-in-finished"

// A step is one tool call of a script.
type step struct {
	server string // "" for a tool of the client's own
	tool   string
	input  string // JSON
}

// A model is a stand-in that speaks Anthropic's Messages API and OpenAI's Responses API. It finds its
// place in the script from the results in a request, so a client may retry.
type model struct {
	URL    string
	t      testing.TB
	script []step

	mu      sync.Mutex
	results map[string]string // by call id
	prompt  string            // the latest request that offered tools
	headers http.Header
}

func newModel(t testing.TB, script ...step) *model {
	m := &model{t: t, script: script, results: map[string]string{}}
	server := httptest.NewServer(m)
	t.Cleanup(server.Close)
	m.URL = server.URL
	return m
}

func callID(step int) string { return fmt.Sprintf("call_step%d", step) }

// result returns the text that the client gave the model for a step.
func (m *model) result(step int) string {
	m.t.Helper()
	m.mu.Lock()
	defer m.mu.Unlock()
	require.Contains(m.t, m.results, callID(step), "the model got no result of step %d", step)
	return m.results[callID(step)]
}

// received returns the whole of the latest request of the conversation, and its headers.
func (m *model) received() (string, http.Header) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.prompt, m.headers
}

// A request holds the parts of both APIs that the stand-in reads.
type request struct {
	Model    string            `json:"model"`
	Tools    []json.RawMessage `json:"tools"`
	Messages []part            `json:"messages"`
	Input    []part            `json:"input"`
}

// A part is a message, or anything within one.
type part struct {
	Type      string          `json:"type,omitempty"`
	ID        string          `json:"id,omitempty"`
	Role      string          `json:"role,omitempty"`
	Model     string          `json:"model,omitempty"`
	Text      *string         `json:"text,omitempty"`
	Name      string          `json:"name,omitempty"`
	Namespace string          `json:"namespace,omitempty"`
	CallID    string          `json:"call_id,omitempty"`
	ToolUseID string          `json:"tool_use_id,omitempty"`
	Arguments json.RawMessage `json:"arguments,omitempty"`
	Input     json.RawMessage `json:"input,omitempty"`
	Content   json.RawMessage `json:"content,omitempty"`
	Output    json.RawMessage `json:"output,omitempty"`
	Usage     json.RawMessage `json:"usage,omitempty"`

	PartialJSON string `json:"partial_json,omitempty"`
	StopReason  string `json:"stop_reason,omitempty"`
}

// partsOf reads content, which both APIs give as a string or as a list.
func partsOf(content json.RawMessage) (parts []part) {
	if text := new(string); json.Unmarshal(content, text) == nil {
		return []part{{Text: text}}
	}
	_ = json.Unmarshal(content, &parts) // anything else holds no text
	return parts
}

func textOf(content json.RawMessage) string {
	var texts []string
	for _, p := range partsOf(content) {
		if p.Text != nil {
			texts = append(texts, *p.Text)
		}
	}
	return strings.Join(texts, "\n")
}

func (m *model) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var asked request
	body, err := io.ReadAll(r.Body)
	if err != nil || json.Unmarshal(body, &asked) != nil {
		http.NotFound(w, r)
		return
	}
	switch r.URL.Path {
	case "/v1/messages":
		stream(w, messageEvents(m.next(asked, body, r.Header)))
	case "/v1/responses":
		stream(w, responseEvents(m.next(asked, body, r.Header)))
	default:
		http.NotFound(w, r)
	}
}

// next returns the call to make, or nil to end the turn. A request without tools is a side job of the
// client's, such as finding a title.
func (m *model) next(asked request, body []byte, headers http.Header) (id string, _ *step) {
	offersTools, results := len(asked.Tools) > 0, map[string]string{}
	for _, item := range asked.Input {
		offersTools = offersTools || item.Type == "additional_tools"
		if item.Output != nil {
			results[item.CallID] = textOf(item.Output)
		}
	}
	for _, message := range asked.Messages {
		for _, block := range partsOf(message.Content) {
			if block.ToolUseID != "" {
				results[block.ToolUseID] = textOf(block.Content)
			}
		}
	}
	if !offersTools {
		return "aside", nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.results, m.prompt, m.headers = results, string(body), headers
	if len(results) >= len(m.script) {
		return "end", nil
	}
	return callID(len(results)), &m.script[len(results)]
}

type event struct {
	Type         string          `json:"type"`
	Index        int             `json:"index"`
	Message      *part           `json:"message,omitempty"`
	ContentBlock *part           `json:"content_block,omitempty"`
	Delta        *part           `json:"delta,omitempty"`
	Response     *part           `json:"response,omitempty"`
	Item         *part           `json:"item,omitempty"`
	Usage        json.RawMessage `json:"usage,omitempty"`
}

const usage = `{"input_tokens":1,"output_tokens":1,"total_tokens":2}`

func stream(w http.ResponseWriter, events []event) {
	w.Header().Set("Content-Type", "text/event-stream")
	for _, e := range events {
		fmt.Fprintf(w, "event: %s\ndata: %s\n\n", e.Type, encode(e))
	}
}

func encode(value any) []byte {
	encoded, _ := json.Marshal(value) // callers pass plain data
	return encoded
}

func messageEvents(id string, call *step) []event {
	block, delta, stop := part{Type: "text", Text: new("")}, part{Type: "text_delta", Text: new(finalAnswer)}, "end_turn"
	if call != nil {
		block, delta, stop = part{Type: "tool_use", ID: id, Name: call.tool, Input: []byte("{}")}, part{Type: "input_json_delta", PartialJSON: call.input}, "tool_use"
		if call.server != "" {
			block.Name = "mcp__" + call.server + "__" + call.tool
		}
	}
	return []event{
		{Type: "message_start", Message: &part{Type: "message", ID: "msg_" + id, Role: "assistant", Model: "stand-in", Content: []byte("[]"), Usage: []byte(usage)}},
		{Type: "content_block_start", ContentBlock: &block},
		{Type: "content_block_delta", Delta: &delta},
		{Type: "content_block_stop"},
		{Type: "message_delta", Delta: &part{StopReason: stop}, Usage: []byte(usage)},
		{Type: "message_stop"},
	}
}

func responseEvents(id string, call *step) []event {
	item := part{Type: "message", ID: "msg_" + id, Role: "assistant", Content: encode([]part{{Type: "output_text", Text: new(finalAnswer)}})}
	if call != nil {
		item = part{Type: "function_call", CallID: id, Name: call.tool, Arguments: encode(call.input)}
		switch {
		case !json.Valid([]byte(call.input)): // Codex takes a patch, or a script, as free text.
			item.Type, item.Arguments, item.Input = "custom_tool_call", nil, encode(call.input)
		case call.server == "collaboration": // Codex's own tools for subagents
			item.Namespace = call.server
		case call.server != "":
			item.Namespace = "mcp__" + call.server
		}
		if call.tool == "apply_patch" { // Its input is the patch itself.
			item = part{Type: "custom_tool_call", CallID: id, Name: call.tool, Input: encode(call.input)}
		}
	}
	return []event{
		{Type: "response.created", Response: &part{ID: "resp_" + id}},
		{Type: "response.output_item.done", Item: &item},
		{Type: "response.completed", Response: &part{ID: "resp_" + id, Usage: []byte(usage)}},
	}
}
