package envfile

import (
	"bytes"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"

	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"sandbox-mcp/internal/support/mask"
)

// A value is masked wherever it appears from these lengths on. A shorter one would hide ordinary text, so
// it is masked only after its name.
const (
	minMixed  = 6  // with letters, and digits or signs
	minNumber = 8  // also the least that is a secret at all, unless it is called a password
	minWord   = 11 // letters and dashes
)

type forms struct{ token, key, inURL, parameter, reference, path, placeholder, word *regexp.Regexp }

var known = sync.OnceValue(func() forms {
	return forms{
		token: regexp.MustCompile(`\b(?:` + strings.Join([]string{
			`[sr]k_(?:live|test)_\w{10,}`, `whsec_[\w+/=]{16,}`, // Stripe
			`sk-[\w-]{20,}`, `(?:gsk|hf|r8)_\w{20,}`, `xai-\w{20,}`, // makers and hosts of models
			`(?:gh[pousr]|github_pat)_\w{20,}`, `gl(?:pat|rt|dt)-[\w-]{20,}`, `npm_\w{30,}`, `pypi-[\w-]{30,}`, `dckr_pat_[\w-]{20,}`,
			`(?:xox[abeprs]|xapp)-[\w-]{10,}`, `SG\.[\w-]{16,}\.[\w-]{16,}`, `\d{8,10}:AA[\w-]{30,}`, // Slack, SendGrid, Telegram
			`(?:AKIA|ASIA)[A-Z0-9]{16}\b`, `AIza[\w-]{30,}`, `GOCSPX-[\w-]{20,}`, `ya29\.[\w.-]{20,}`, `do[por]_v1_\w{30,}`, `hv[sb]\.[\w-]{20,}`,
			`(?:shp(?:at|ss|ca)|sbp|sb_secret|lin_api|sntry[su])_[\w+/=-]{20,}`, `AGE-SECRET-KEY-1\w{30,}`,
			`eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}`, // a JSON web token
			`hooks\.slack\.com/\w+/[\w/]{20,}`, `discord(?:app)?\.com/api/webhooks/[\w/-]{20,}`,
		}, "|") + `)`),
		key:         regexp.MustCompile(`-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----([^-]+)-----END`),
		inURL:       regexp.MustCompile(`://([^\s:/@"']*)(?::([^\s"'@]*(?:@[^\s"'@/?]*)*))?@`),
		parameter:   regexp.MustCompile(`(?:^|[?&;\s])([A-Za-z_-]+)=([^\s&;"']+)`),
		reference:   regexp.MustCompile(`^\$(?:[A-Z_][A-Z0-9_]*|\{.*\}|\(.*\))$`),
		path:        regexp.MustCompile(`^(?:~|\.\.?)/|^(?:/[a-z0-9_.-]+)+$|^[\w./-]+\.(?:pem|key|json|p8|p12|crt)$`),
		placeholder: regexp.MustCompile(`(?i)^(?:(?:your|change|replace|insert|todo)[a-z_ -]*|<.*>|x+|true|false|yes|no|on|off|null|none)$`),
		word:        regexp.MustCompile(`^(?:[A-Z]?[a-z_. -]+|[A-Z_]+)$`),
	}
})

// Secrets returns what looks like a secret in a file's content, as values for a [mask.Masker]: by the
// variable's name, by a known form of token, or as the password in an address.
func Secrets(content []byte) []string {
	decoded, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), content) // It replaces what it cannot decode.
	f := finder{forms: known()}
	all := assignments(string(decoded))
	for _, a := range all {
		if !namesSecret(a.name) {
			f.settings = append(f.settings, a.value)
		}
	}
	for _, a := range all {
		if namesSecret(a.name) {
			f.add(a.name, a.lead, a.written, "")
			f.add(a.name, a.name+"=", a.value, "")
			// For Node's loader a comment needs no space before it.
			if start, _, _ := strings.Cut(a.value, "#"); len(start) >= minWord {
				f.add(a.name, a.name+"=", start, "")
			}
		}
		for _, m := range f.parameter.FindAllStringSubmatch(a.written, -1) {
			if namesSecret(m[1]) || m[1] == "sig" {
				f.add(m[1], m[1]+"=", m[2], "")
			}
		}
	}
	f.findAnywhere(string(decoded))
	// Some loaders, such as Java's, take each byte that is not UTF-8 for a character.
	for _, secret := range f.found {
		if !utf8.ValidString(secret) {
			shown, _ := charmap.ISO8859_1.NewDecoder().String(secret)
			f.found = append(f.found, shown)
		}
	}
	// Printed as it is, UTF-16 is as readable as ever.
	if bytes.HasPrefix(content, []byte("\xff\xfe")) || bytes.HasPrefix(content, []byte("\xfe\xff")) {
		for _, secret := range f.found {
			wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM).NewEncoder().String(secret)
			f.found = append(f.found, strings.TrimSuffix(strings.ReplaceAll(wide, "\x1f\x00", "\x1f"), "\x00"))
		}
	}
	slices.Sort(f.found)
	return slices.Compact(f.found)
}

// namesSecret leaves out the settings that are only about a secret, such as TOKEN_URL.
func namesSecret(name string) bool {
	words := strings.FieldsFunc(strings.ToLower(name), func(r rune) bool { return r == '_' || r == '-' || r == '.' })
	if len(words) == 0 || name == "PWD" {
		return false
	}
	switch words[len(words)-1] {
	case "auth", "pwd", "dbpass", "mnemonic":
		return true
	case "url", "uri", "endpoint", "host", "domain", "port", "file", "path", "dir", "name", "id", "user", "username", "header", "prefix",
		"type", "algorithm", "ttl", "timeout", "expiry", "expiration", "in", "lifetime", "length", "size", "limit", "rounds", "enabled", "region":
		return false
	}
	return mask.NamesCredential(name)
}

type finder struct {
	forms
	settings []string // the values that are not secret
	found    []string
}

// add takes the value of something that is named like a secret, with the text around it.
func (f *finder) add(name, before, value, after string) {
	if scheme, rest, _ := strings.Cut(value, " "); slices.Contains([]string{"bearer", "basic", "token"}, strings.ToLower(scheme)) && rest != "" {
		before, value = before+scheme+" ", rest
	}
	number := strings.Trim(value, "0123456789") == ""
	switch {
	case value == "", strings.Contains(value, mask.Placeholder), f.reference.MatchString(value), f.path.MatchString(value), f.placeholder.MatchString(value):
	case number && len(value) < minNumber && !strings.Contains(strings.ToLower(name), "pass"):
	case len(value) < minMixed, number && len(value) < minNumber, f.isWord(value):
		f.found = append(f.found, mask.Between(before, value, after))
	default:
		f.found = append(f.found, value)
	}
}

// isWord reports whether a value is likely to be in the project's code too, as the password "postgres" is.
func (f *finder) isWord(value string) bool {
	return f.word.MatchString(value) && (len(value) < minWord || value == "development" || slices.Contains(f.settings, value))
}

// findAnywhere finds the secrets that show by their form, also in comments and in lines that are no assignment.
func (f *finder) findAnywhere(content string) {
	f.found = append(f.found, f.token.FindAllString(content, -1)...)
	for _, m := range f.key.FindAllStringSubmatch(content, -1) {
		for line := range strings.FieldsSeq(strings.NewReplacer(`\n`, " ", `\r`, " ").Replace(m[1])) {
			if len(line) >= minMixed {
				f.found = append(f.found, line)
			}
		}
	}
	for _, m := range f.inURL.FindAllStringSubmatch(content, -1) {
		const minToken = 20
		user, password := m[1], m[2]
		if password == "" && len(user) >= minToken {
			f.add("token", "//", user, "@")
		}
		f.add("password", "//"+user+":", password, "@")
		if plain, err := url.PathUnescape(password); err == nil {
			f.add("password", "//"+user+":", plain, "@")
		}
	}
}
