// Package envfile finds the secrets in a folder's ignored .env files.
//
// It reads such a file in the dialect of any common loader, and a line that it cannot read costs only
// that line. It gives each secret both as programs get it and as the file spells it.
package envfile

import (
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"sync"

	"github.com/joho/godotenv"
)

// IsName reports whether a file's name is like .env, .env.local, .envrc or prod.env.
func IsName(name string) bool {
	return strings.HasPrefix(name, ".env") || strings.HasSuffix(name, ".env")
}

// An assignment is one variable of a file.
type assignment struct {
	name    string
	lead    string // the text from the name up to the value
	written string // the value as it is spelled, without quotes and comment
	value   string
}

// assignmentStart also finds a variable that is commented out, whose value may still be valid.
var assignmentStart = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?m)(?:^|\r)[ \t#;]*(?:(?:export|set|declare -x)[ \t]+|\$env:)?([A-Za-z_][\w.-]*)[ \t]*[=:][ \t]*`)
})

var lineEnd = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`[\r\n]|[ \t]#`) })

// assignments gives the parser one variable at a time, since it would give up at the first odd line, and
// keep only the last value of a name.
func assignments(content string) (all []assignment) {
	for _, at := range assignmentStart().FindAllStringSubmatchIndex(content, -1) {
		a, rest := assignment{name: content[at[2]:at[3]], lead: content[at[2]:at[1]]}, content[at[1]:]
		// The parser would end a value only at the last of a line's comments.
		statement, start := rest, at[1]-1
		if end := lineEnd().FindStringIndex(content[start:]); end != nil {
			statement = rest[:max(end[0]-1, 0)]
		}
		if end := closingQuote(rest); end > 0 {
			a.lead, statement = a.lead+rest[:1], rest[:end+1]
			if rest[0] == '`' { // Only Node's loader has these, and takes them as single quotes.
				statement = "'" + rest[1:end] + "'"
			}
		}
		a.written, _ = url.PathUnescape(parse(escapeSpecial(statement))) // escapeSpecial leaves no stray percent sign.
		a.value = parse(statement)
		if strings.Contains(a.written, "$") && statement[0] != '\'' {
			a.value = a.written // What it expands to depends on the loader and its environment.
		}
		all = append(all, a)
	}
	return all
}

// closingQuote returns where the quoted text at the start of s ends, or 0.
func closingQuote(s string) int {
	if s == "" || !strings.ContainsAny(s[:1], "\"'`") {
		return 0
	}
	for i := 1; i < len(s); i++ {
		switch {
		case s[i] == '\\':
			i++
		case s[i] == s[0] && endsValue(s[i+1:]):
			return i
		case s[i] == s[0]:
			return 0
		}
	}
	return 0
}

func endsValue(rest string) bool { return rest == "" || strings.ContainsAny(rest[:1], " \t\r\n#;,") }

// parse returns the value that a statement spells. One that the parser refuses is taken as it stands.
func parse(statement string) string {
	variables, err := godotenv.Unmarshal("V=" + statement)
	if err != nil || len(variables) > 1 {
		return strings.Trim(statement, "\"' \t")
	}
	return variables["V"]
}

// escapeSpecial writes as in a URL each byte that the parser would interpret or replace.
func escapeSpecial(s string) string {
	var out []byte
	for i := range len(s) {
		escapedQuote := i > 0 && i < len(s)-1 && s[i-1] == '\\' && (s[i] == '"' || s[i] == '\'')
		if escapedQuote || s[i] >= 0x80 || strings.IndexByte("\\$%\r", s[i]) >= 0 {
			out = fmt.Appendf(out, "%%%02X", s[i])
		} else {
			out = append(out, s[i])
		}
	}
	return string(out)
}
