package policy

import (
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/bmatcuk/doublestar/v4"

	"sandbox-mcp/internal/support/errs"
)

// KindCredential is a request to which the proxy adds a secret.
const KindCredential Kind = "credential"

// maxDecodings is how many layers of percent-encoding are looked through.
const maxDecodings = 4

// RequestRules decide which HTTP requests may carry a credential.
type RequestRules struct {
	Lists                  // of "METHOD /path"; see [CheckRequestPattern]
	Reads, Writes Decision // where no rule matches
}

// A Request is an HTTP request, as far as rules see it.
type Request struct {
	Method string
	Path   string // as it is sent, still escaped
	Reads  bool   // it changes nothing on the server
}

// Judge decides on a request, which a person knows as subject. The strictest matching rule wins.
//
// Servers differ in how they read a path. So a rule that allows must match both its plain and its most lenient
// reading, while a rule that asks or denies needs only the lenient one, and also covers all below it.
func (rules RequestRules) Judge(subject string, r Request) Verdict {
	part := Part{Kind: KindCredential, Text: subject}
	plain, err := url.PathUnescape(r.Path)
	if err != nil || !strings.HasPrefix(plain, "/") || PathClimbs(r.Path) {
		part.Decision, part.Rule, part.Reason = Deny, "built-in", `servers could read its path in different ways; write it without ".."`
		return verdictOf(part)
	}
	lenient := lenientPath(r.Path)
	var found ruling
	for decision, pattern := range rules.all {
		method, glob, _ := strings.Cut(pattern, " ")
		if method != "*" && method != r.Method && (method != http.MethodGet || r.Method != http.MethodHead) {
			continue
		}
		wide := lenientPath(glob)
		matches := doublestar.MatchUnvalidated(glob, plain) && doublestar.MatchUnvalidated(wide, lenient)
		if decision != Allow {
			// Many servers take /name.json or /name.git for /name.
			matches = slices.ContainsFunc([]string{"", ".*", "/**", ".*/**"}, func(more string) bool {
				return doublestar.MatchUnvalidated(strings.TrimSuffix(wide, "/")+more, lenient)
			})
		}
		if matches {
			found = found.stricter(matched(decision, pattern))
		}
	}
	if found.decision == "" {
		found = ruling{rules.Writes, "writes", fmt.Sprintf("it may change something, no rule matches, and writes is %s", rules.Writes)}
		if r.Reads {
			found = ruling{rules.Reads, "reads", fmt.Sprintf("no rule matches, and reads is %s", rules.Reads)}
		}
	}
	part.Decision, part.Rule, part.Reason = found.decision, found.rule, found.reason
	return verdictOf(part)
}

// CheckRequestPattern says what is wrong with a rule for requests, or returns nil.
func CheckRequestPattern(pattern string) error {
	method, glob, _ := strings.Cut(pattern, " ")
	isMethod := method == "*" || (method != "" && strings.Trim(method, "ABCDEFGHIJKLMNOPQRSTUVWXYZ-") == "")
	if !isMethod || !strings.HasPrefix(glob, "/") || strings.ContainsAny(glob, "?#;%\\[]{}") || PathClimbs(glob) {
		return errs.InvalidArgument.Errorf(`%q is not a method in capitals, or *, and a plain path without a query, as in "POST /repos/*/*/issues"`, pattern)
	}
	return nil
}

// PathClimbs reports whether the most lenient server would find ".." in an escaped path.
func PathClimbs(path string) bool {
	decoded := decodeLeniently(path)
	return decodeOnce(decoded) != decoded || slices.ContainsFunc(segments(decoded), func(segment string) bool {
		return strings.HasPrefix(segment, "..") && strings.Trim(segment, ". \t") == ""
	})
}

// lenientPath reads an escaped path as the most lenient server would: decoded again and again, in any letter case,
// and without empty segments or the dots and spaces that end one.
func lenientPath(path string) string {
	var kept []string
	for _, segment := range segments(strings.ToLower(decodeLeniently(path))) {
		if segment = strings.TrimRight(segment, ". \t\r\n"); segment != "" {
			kept = append(kept, segment)
		}
	}
	return "/" + strings.Join(kept, "/")
}

// segments splits a decoded path at either kind of slash, and drops what some servers take for a segment's parameters.
func segments(path string) []string {
	parts := strings.Split(strings.ReplaceAll(path, `\`, "/"), "/")
	for i, part := range parts {
		if end := strings.IndexAny(part, ";?#\x00"); end >= 0 {
			parts[i] = part[:end]
		}
	}
	return parts
}

func decodeLeniently(path string) string {
	for range maxDecodings {
		path = decodeOnce(path)
	}
	return path
}

var escapedByte = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`%[0-9a-fA-F]{2}`) })

// decodeOnce is [url.PathUnescape], except that it leaves a stray percent sign as it is.
func decodeOnce(path string) string {
	return escapedByte().ReplaceAllStringFunc(path, func(escaped string) string {
		plain, _ := url.PathUnescape(escaped) // it is well formed
		return plain
	})
}
