package text

import (
	"cmp"
	"encoding/json"
	"net/url"
	"slices"
	"strings"
)

// Masked stands where a secret was.
const Masked = "***"

// minSecretLine is the shortest line of a multi-line secret that is masked by itself. Shorter ones,
// such as a lone brace, would hide ordinary text.
const minSecretLine = 16

// A Masker hides secret values in text. A nil Masker hides nothing. It is safe for parallel use.
type Masker struct {
	values []string
}

// NewMasker returns a Masker for the values, which also knows them without surrounding space, escaped
// for JSON or a URL, and line by line. With no value that holds more than space it returns nil.
func NewMasker(secrets ...string) *Masker { return (*Masker)(nil).With(secrets...) }

// With returns a Masker that hides these values too.
func (m *Masker) With(secrets ...string) *Masker {
	var values []string
	for _, secret := range secrets {
		if secret = strings.TrimSpace(secret); secret == "" {
			continue
		}
		quoted, _ := json.Marshal(secret) // a string always encodes
		values = append(values, secret, string(quoted[1:len(quoted)-1]), url.QueryEscape(secret))
		for line := range strings.Lines(secret) {
			if line = strings.TrimSpace(line); len(line) >= minSecretLine {
				values = append(values, line)
			}
		}
	}
	if len(values) == 0 {
		return m
	}
	if m != nil {
		values = append(values, m.values...)
	}
	slices.Sort(values)
	return &Masker{values: slices.Compact(values)}
}

// Mask replaces each secret in s by [Masked]. Secrets that overlap are hidden as one. Mask before
// cutting a text: half a secret is not recognised.
func (m *Masker) Mask(s string) string {
	spans := m.find(s)
	if len(spans) == 0 {
		return s
	}
	var out strings.Builder
	copied := 0
	for _, sp := range spans {
		out.WriteString(s[copied:sp.start])
		out.WriteString(Masked)
		copied = sp.end
	}
	return out.String() + s[copied:]
}

// Blank overwrites each secret in data with asterisks, so that offsets hold, and reports whether it found any.
func (m *Masker) Blank(data []byte) bool {
	spans := m.find(string(data))
	for _, sp := range spans {
		copy(data[sp.start:], strings.Repeat("*", sp.end-sp.start))
	}
	return len(spans) > 0
}

// Split masks a piece of a stream. It holds back an end that may be the start of a secret: put held
// before the next piece, and pass what is held at the stream's end to [Masker.Mask].
func (m *Masker) Split(s string) (masked, held string) {
	if m == nil {
		return s, ""
	}
	cut := len(s)
	for _, v := range m.values {
		for i := max(0, len(s)-len(v)+1); i < cut; i++ {
			if strings.HasPrefix(v, s[i:]) {
				cut = i
			}
		}
	}
	for _, sp := range m.find(s) {
		if sp.start < cut && cut < sp.end {
			cut = sp.start
		}
	}
	return m.Mask(s[:cut]), s[cut:]
}

type span struct{ start, end int }

// find returns where the secrets are, in order and with overlaps joined.
func (m *Masker) find(s string) []span {
	if m == nil {
		return nil
	}
	var spans []span
	for _, v := range m.values {
		for from := 0; ; from++ {
			i := strings.Index(s[from:], v)
			if i < 0 {
				break
			}
			from += i
			spans = append(spans, span{from, from + len(v)})
		}
	}
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	joined := spans[:0]
	for _, sp := range spans {
		if last := len(joined) - 1; last >= 0 && sp.start < joined[last].end {
			joined[last].end = max(joined[last].end, sp.end)
		} else {
			joined = append(joined, sp)
		}
	}
	return joined
}
