package credentials

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/text"
)

const (
	// maxHead is how much of a body is read before the request is judged. The rest is streamed.
	maxHead = 1 << 20
	// maxShown is how much of a body a person is shown.
	maxShown = 4 << 10
)

// A request is a client's request with the start of its body.
type request struct {
	*http.Request
	head  []byte
	whole bool // head is all of the body
}

func readRequest(r *http.Request) (*request, error) {
	head, err := io.ReadAll(io.LimitReader(r.Body, maxHead))
	return &request{Request: r, head: head, whole: len(head) < maxHead}, err
}

// body returns the whole body. Only that of a whole request can be read twice.
func (r *request) body() io.ReadCloser {
	switch {
	case len(r.head) == 0:
		return http.NoBody
	case r.whole:
		return io.NopCloser(bytes.NewReader(r.head))
	}
	return io.NopCloser(io.MultiReader(bytes.NewReader(r.head), r.Body))
}

// mediaType is cut as lenient servers cut it, which take what a strict parser refuses.
func (r *request) mediaType() string {
	kind, _, _ := strings.Cut(strings.ReplaceAll(r.Header.Get("Content-Type"), ",", ";"), ";")
	return strings.ToLower(strings.TrimSpace(kind))
}

// action returns what the gate is told of a request.
func (s site) action(r *request) gate.Action {
	// The query stays out of the audit log, since it may hold a signature.
	subject := r.Method + " https://" + strings.TrimSuffix(s.address, ":443") + r.URL.EscapedPath()
	action := gate.Action{Subject: subject, Verdict: s.judge(subject, r)}
	if action.Verdict.Decision == policy.Ask {
		action.Digest = gate.Digest(r.URL.RawQuery, strconv.FormatInt(r.ContentLength, 10), string(r.head))
		action.Detail = r.describe()
	}
	return action
}

func (s site) judge(subject string, r *request) policy.Verdict {
	if why := r.whyMisleading(); why != "" {
		part := policy.Part{Kind: policy.KindCredential, Text: subject, Decision: policy.Deny, Rule: "built-in", Reason: why}
		return policy.Verdict{Decision: policy.Deny, Parts: []policy.Part{part}}
	}
	rules, path, reads := s.RequestRules(), r.URL.EscapedPath(), s.onlyReads(r)
	verdict := rules.Judge(subject, policy.Request{Method: r.Method, Path: path, Reads: reads})
	hasParameters := r.Method == http.MethodPost && (r.isForm() || strings.Contains(r.mediaType(), "json"))
	if reads || !hasParameters || (r.whole && len(r.Header.Values("Content-Encoding")) == 0) {
		return verdict
	}
	// What was not seen of the body could name any method.
	for _, method := range []string{http.MethodPut, http.MethodPatch, http.MethodDelete} {
		other := rules.Judge(subject, policy.Request{Method: method, Path: path})
		if policy.Stricter(other.Decision, verdict.Decision) != verdict.Decision {
			verdict = other
			verdict.Parts[0].Reason = fmt.Sprintf("a body that is compressed or over %s could turn it into a %s, for which: %s", text.Size(maxHead), method, other.Parts[0].Reason)
		}
	}
	return verdict
}

func (r *request) isForm() bool {
	kind := r.mediaType()
	return kind == "" || kind == "application/x-www-form-urlencoded" || strings.HasPrefix(kind, "multipart/")
}

// overridePart matches the header of a part of a form that is named _method.
var overridePart = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?i)\bname\s*=[\s"'\\[]*[_.]\\?method\b`) })

// whyMisleading says why a server could take the request for another than the one that rules see, or returns "".
func (r *request) whyMisleading() string {
	if r.Method != strings.ToUpper(r.Method) || slices.Contains([]string{http.MethodConnect, http.MethodTrace, "TRACK"}, r.Method) {
		return "this method never gets a credential"
	}
	if r.URL.Opaque != "" || len(r.Header.Values("Content-Type")) > 1 {
		return "it is malformed"
	}
	names := parameterNames(r.URL.RawQuery)
	for name := range r.Header {
		names = append(names, name)
	}
	var members map[string]json.RawMessage
	switch {
	case r.Method != http.MethodPost: // Only that method is overridden by a body.
	case strings.HasPrefix(r.mediaType(), "multipart/"):
		if overridePart().Match(r.head) {
			names = append(names, "_method")
		}
	case r.isForm():
		names = append(names, parameterNames(string(r.head))...)
	case json.Unmarshal(r.head, &members) == nil:
		for name := range members {
			names = append(names, name)
		}
	}
	if i := slices.IndexFunc(names, overrides); i >= 0 {
		return fmt.Sprintf("%s could change its method, path or host on the server; send the request as it is meant", text.Shorten(names[i], 40))
	}
	return ""
}

// parameterNames is more lenient than [url.ParseQuery], which drops what some servers read.
func parameterNames(query string) (names []string) {
	for pair := range strings.FieldsFuncSeq(query, func(r rune) bool { return r == '&' || r == ';' }) {
		name, _, _ := strings.Cut(pair, "=")
		if plain, err := url.QueryUnescape(name); err == nil {
			name = plain
		}
		names = append(names, name)
	}
	return names
}

// overrides reports whether frameworks take a header or parameter of this name in place of the request's own line.
// Some of them read a dot, a dash and an underscore alike, and drop what follows a bracket.
func overrides(name string) bool {
	name = strings.TrimLeft(strings.ToLower(name), " [")
	if end := strings.IndexAny(name, "[]\x00"); end >= 0 {
		name = name[:end]
	}
	return slices.Contains([]string{
		"-method", "$httpmethod", "x-http-method", "x-http-method-override", "x-method-override",
		"x-original-method", "x-original-url", "x-original-uri", "x-rewrite-url", "x-forwarded-method", "x-forwarded-uri", "x-forwarded-prefix",
		"x-host", "x-original-host", "x-http-host-override", "x-forwarded-server",
	}, strings.ReplaceAll(strings.ReplaceAll(name, "_", "-"), ".", "-"))
}

// describe shows a person the query and the start of the body.
func (r *request) describe() string {
	var lines []string
	if r.URL.RawQuery != "" {
		lines = append(lines, "Query: "+r.URL.RawQuery)
	}
	shown := string(r.head)
	if r.mediaType() == "application/x-git-receive-pack-request" {
		shown, _, _ = strings.Cut(shown, "0000PACK") // what comes before names each ref, with its old and new commit
	}
	shown = text.Head(shown, maxShown)
	switch {
	case len(shown) < len(r.head):
		lines = append(lines, "The body starts with this, and the rest is not shown:", shown)
	case shown != "":
		lines = append(lines, "Body:", shown)
	}
	return strings.Join(lines, "\n")
}
