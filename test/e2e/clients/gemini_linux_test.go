package clients

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
)

// A geminiContent is a message of Google's Gemini API.
type geminiContent struct {
	Role  string       `json:"role"`
	Parts []geminiPart `json:"parts"`
}

type geminiPart struct {
	Text     string          `json:"text,omitempty"`
	Call     *geminiFunction `json:"functionCall,omitempty"`
	Response *geminiFunction `json:"functionResponse,omitempty"`
}

type geminiFunction struct {
	Name     string          `json:"name"`
	Args     json.RawMessage `json:"args,omitempty"`
	Response *struct {
		Output string `json:"output"`
		Error  string `json:"error"`
	} `json:"response,omitempty"`
}

// geminiURL serves the model's script through the Gemini API, and returns the address.
func (m *model) geminiURL() string {
	server := httptest.NewServer(http.HandlerFunc(m.serveGemini))
	m.t.Cleanup(server.Close)
	return server.URL
}

func (m *model) serveGemini(w http.ResponseWriter, r *http.Request) {
	var asked struct {
		Tools    []json.RawMessage `json:"tools"`
		Contents []geminiContent   `json:"contents"`
	}
	body, err := io.ReadAll(r.Body)
	if err != nil || json.Unmarshal(body, &asked) != nil || !strings.HasSuffix(r.URL.Path, ":streamGenerateContent") {
		http.NotFound(w, r)
		return
	}
	// This API matches results to calls by their order.
	translated := request{Tools: asked.Tools}
	for _, content := range asked.Contents {
		for _, p := range content.Parts {
			if p.Response != nil && p.Response.Response != nil {
				result := p.Response.Response
				translated.Input = append(translated.Input, part{CallID: callID(len(translated.Input)), Output: encode(result.Output + result.Error)})
			}
		}
	}
	answer := geminiPart{Text: finalAnswer}
	if _, call := m.next(translated, body, r.Header); call != nil {
		answer = geminiPart{Call: &geminiFunction{Name: "mcp_" + call.server + "_" + call.tool, Args: []byte(call.input)}}
	}
	w.Header().Set("Content-Type", "text/event-stream")
	fmt.Fprintf(w, `data: {"candidates":[{"content":%s,"finishReason":"STOP"}]}`+"\n\n", encode(geminiContent{"model", []geminiPart{answer}}))
}
