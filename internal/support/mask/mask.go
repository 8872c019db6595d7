// Package mask hides secret values in text.
//
// A [Masker] finds each value that it was given, also when it is escaped for JSON or a URL, split over the pieces
// of a stream, or partly cut off. It keeps every line end, so line numbers stay right. It does not recognise other
// encodings, such as base64. It does no I/O.
package mask

import (
	"cmp"
	"encoding/json"
	"io"
	"net/url"
	"slices"
	"strings"
)

// Placeholder is shown in place of a secret.
const Placeholder = "***"

const (
	// minSecretLine is the shortest line of a multi-line secret that is masked by itself. Shorter ones,
	// such as a lone brace, would hide ordinary text.
	minSecretLine = 16
	// minFragment is the shortest piece beside a cut that is taken for part of a secret.
	minFragment = 4

	contextMark = "\x1f"
)

// Between returns a value for [New] that hides a secret only where it stands between two texts. Use it for a secret
// that is also an ordinary word.
func Between(before, secret, after string) string {
	return before + contextMark + secret + contextMark + after
}

// A Masker hides secret values in text. A nil Masker hides nothing. It is safe for parallel use.
type Masker struct {
	values   []string  // as they were given, sorted
	patterns []pattern // sorted
	// starts has a bit for each pair of bytes that a pattern starts with, so that one pass looks for all.
	starts [1 << 10]uint64
}

// A pattern is a text to look for, and the part of it to hide.
type pattern struct {
	text   string
	secret span
}

type span struct{ start, end int }

// New returns a Masker for the values. It also recognises each of them without its surrounding space, escaped for
// JSON or a URL, and line by line. If every value is blank it returns nil.
func New(secrets ...string) *Masker { return (*Masker)(nil).With(secrets...) }

// With returns a Masker that hides these values too.
func (m *Masker) With(secrets ...string) *Masker {
	var patterns []pattern
	var values []string
	for _, secret := range secrets {
		if !m.knows(secret) {
			patterns, values = appendForms(patterns, secret), append(values, secret)
		}
	}
	if len(patterns) == 0 {
		return m
	}
	if m != nil {
		patterns, values = append(patterns, m.patterns...), append(values, m.values...)
	}
	slices.Sort(values)
	slices.SortFunc(patterns, func(a, b pattern) int {
		return cmp.Or(strings.Compare(a.text, b.text), a.secret.start-b.secret.start, a.secret.end-b.secret.end)
	})
	more := &Masker{values: values, patterns: slices.Compact(patterns)}
	for _, p := range more.patterns {
		first, last := pairAt(p.text, 0), pairAt(p.text, 0)
		if len(p.text) == 1 {
			last |= 0xff
		}
		for pair := first; pair <= last; pair++ {
			more.starts[pair/64] |= 1 << (pair % 64)
		}
	}
	return more
}

// Equal reports whether two Maskers were given the same values.
func (m *Masker) Equal(other *Masker) bool {
	return m == other || m != nil && other != nil && slices.Equal(m.values, other.values)
}

func (m *Masker) knows(secret string) (known bool) {
	if m != nil {
		_, known = slices.BinarySearch(m.values, secret)
	}
	return known
}

func appendForms(patterns []pattern, secret string) []pattern {
	if parts := strings.Split(secret, contextMark); len(parts) == 3 && parts[1] != "" {
		return append(patterns, pattern{strings.Join(parts, ""), span{len(parts[0]), len(parts[0]) + len(parts[1])}})
	}
	if secret = strings.TrimSpace(secret); secret == "" {
		return patterns
	}
	quoted, _ := json.Marshal(secret) // a string always encodes
	forms := []string{secret, string(quoted[1 : len(quoted)-1]), url.QueryEscape(secret)}
	for line := range strings.Lines(secret) {
		// The first and last line of a PEM key are the same in every key.
		if line = strings.TrimSpace(line); len(line) >= minSecretLine && line != secret && !strings.HasPrefix(line, "-----") {
			forms = append(forms, line)
		}
	}
	for _, form := range slices.Compact(forms) {
		patterns = append(patterns, pattern{form, span{0, len(form)}})
	}
	return patterns
}

func pairAt(s string, i int) uint {
	if i+1 == len(s) {
		return uint(s[i]) << 8
	}
	return uint(s[i])<<8 | uint(s[i+1])
}

// Longest returns how far beyond a piece of text one must look to see all of a secret that lies partly in it.
func (m *Masker) Longest() (longest int) {
	for i := 0; m != nil && i < len(m.patterns); i++ {
		longest = max(longest, len(m.patterns[i].text))
	}
	return longest
}

// Touches reports whether s could match a part of a secret.
func (m *Masker) Touches(s string) bool {
	return m != nil && slices.ContainsFunc(m.patterns, func(p pattern) bool {
		return strings.Contains(p.text[p.secret.start:p.secret.end], s)
	})
}

// Mask replaces each secret in s by [Placeholder], line by line, so that lines keep their numbers. Secrets
// that overlap are hidden as one. Mask before cutting a text: half a secret is not recognised.
func (m *Masker) Mask(s string) string { return hide(s, secretsOf(s, m.find(s))) }

// MaskCut is [Masker.Mask] for a text that was cut by someone who did not know the secrets, and that has
// "…" at each cut. It also hides what is left of a secret there.
func (m *Masker) MaskCut(s string) string {
	const mark = "…"
	if m == nil || !strings.Contains(s, mark) {
		return m.Mask(s)
	}
	found, start := m.find(s), 0
	for piece := range strings.SplitSeq(s, mark) {
		end := start + len(piece)
		for _, p := range m.patterns {
			for _, offset := range p.acrossCuts(piece, start > 0, end < len(s)) {
				at := start + offset
				found = append(found, match{secret: span{max(at+p.secret.start, start), min(at+p.secret.end, end)}})
			}
		}
		start = end + len(mark)
	}
	return hide(s, secretsOf(s, found))
}

// acrossCuts returns the offsets at which the pattern could lie over a cut end of piece.
func (p pattern) acrossCuts(piece string, cutBefore, cutAfter bool) (offsets []int) {
	if at := strings.Index(p.text, piece); cutBefore && cutAfter && at >= 0 && len(piece) >= minFragment {
		return []int{-at}
	}
	for n := minFragment; n <= min(len(piece), len(p.text)-1); n++ {
		if cutBefore && strings.HasSuffix(p.text, piece[:n]) {
			offsets = append(offsets, n-len(p.text))
		}
		if cutAfter && strings.HasPrefix(p.text, piece[len(piece)-n:]) {
			offsets = append(offsets, len(piece)-n)
		}
	}
	return offsets
}

func hide(s string, secrets []span) string {
	if len(secrets) == 0 {
		return s
	}
	var out strings.Builder
	copied := 0
	for _, sp := range secrets {
		out.WriteString(s[copied:sp.start])
		out.WriteString(Placeholder)
		copied = sp.end
	}
	return out.String() + s[copied:]
}

// Blank overwrites each secret in data with asterisks, so that offsets hold, and reports whether it found any.
func (m *Masker) Blank(data []byte) bool {
	s := string(data)
	secrets := secretsOf(s, m.find(s))
	for _, sp := range secrets {
		copy(data[sp.start:], strings.Repeat("*", sp.end-sp.start))
	}
	return len(secrets) > 0
}

// Split masks a piece of a stream. It holds back an end that may be the start of a secret: put held
// before the next piece, and pass what is held at the stream's end to [Masker.Mask].
func (m *Masker) Split(s string) (masked, held string) {
	if m == nil {
		return s, ""
	}
	cut := len(s)
	for _, p := range m.patterns {
		for i := max(0, len(s)-len(p.text)+1); i < cut; i++ {
			if p.text[0] == s[i] && strings.HasPrefix(p.text, s[i:]) {
				cut = i
			}
		}
	}
	found := m.find(s)
	for _, f := range slices.Backward(found) {
		if f.whole.start < cut && cut < f.whole.end {
			cut = f.whole.start
		}
	}
	found = slices.DeleteFunc(found, func(f match) bool { return f.whole.start >= cut })
	return hide(s[:cut], secretsOf(s, found)), s[cut:]
}

// A Writer masks what is written to it, and passes it on. Call Flush at the end.
type Writer struct {
	Masker *Masker
	To     io.Writer
	Found  bool // it has masked something

	held string
}

func (w *Writer) Write(p []byte) (int, error) {
	plain := w.held + string(p)
	var masked string
	masked, w.held = w.Masker.Split(plain)
	return len(p), w.pass(plain[:len(plain)-len(w.held)], masked)
}

// Flush passes on what was held back.
func (w *Writer) Flush() error {
	plain := w.held
	w.held = ""
	return w.pass(plain, w.Masker.Mask(plain))
}

func (w *Writer) pass(plain, masked string) error {
	w.Found = w.Found || masked != plain
	_, err := io.WriteString(w.To, masked)
	return err
}

// A match is where a pattern is in a text.
type match struct{ whole, secret span }

// find returns the matches in order of their start.
func (m *Masker) find(s string) (found []match) {
	if m == nil {
		return nil
	}
	for i := range len(s) {
		if pair := pairAt(s, i); m.starts[pair/64]&(1<<(pair%64)) == 0 {
			continue
		}
		first, _ := slices.BinarySearchFunc(m.patterns, s[i], func(p pattern, b byte) int { return cmp.Compare(p.text[0], b) })
		for _, p := range m.patterns[first:] {
			if strings.HasPrefix(s[i:], p.text) {
				found = append(found, match{span{i, i + len(p.text)}, span{i + p.secret.start, i + p.secret.end}})
			} else if p.text > s[i:] {
				break
			}
		}
	}
	return found
}

// secretsOf returns what to hide in s: in order, with overlaps joined, and without line ends.
func secretsOf(s string, found []match) (secrets []span) {
	slices.SortFunc(found, func(a, b match) int { return cmp.Compare(a.secret.start, b.secret.start) })
	for i := 0; i < len(found); {
		joined := found[i].secret
		for i++; i < len(found) && found[i].secret.start < joined.end; i++ {
			joined.end = max(joined.end, found[i].secret.end)
		}
		for at := joined.start; at < joined.end; at++ {
			length := strings.IndexAny(s[at:joined.end], "\r\n")
			if length < 0 {
				length = joined.end - at
			}
			if length > 0 {
				secrets = append(secrets, span{at, at + length})
			}
			at += length
		}
	}
	return secrets
}

// NamesCredential reports whether the name of a variable, header or parameter suggests a secret value.
func NamesCredential(name string) bool {
	words := strings.FieldsFunc(strings.ToLower(name), func(r rune) bool { return r < 'a' || r > 'z' })
	return slices.ContainsFunc(words, func(word string) bool {
		word = strings.TrimSuffix(word, "s")
		return slices.Contains([]string{"pas", "pw", "pat", "salt", "pepper"}, word) ||
			slices.ContainsFunc([]string{"token", "secret", "password", "passwd", "passphrase", "key", "authorization", "cookie", "credential"}, func(end string) bool {
				return strings.HasSuffix(word, end)
			})
	})
}

// A run is a row of asterisks in masked text: a mask, or three or more that stand for themselves.
type run struct {
	span
	before, after string // the text beside it, up to the end of the line or the next run
	secret        bool   // it hides something
	used          bool
}

// Unmask puts secrets back into a text. edited is a changed copy of the masked form of original. Unmask replaces
// each mask in it by the secret that it stood for, and returns how many it replaced. It recognises a mask by the
// text before it on its line, or else by its position among the masks. ok is false if a secret would be lost while
// some mask could not be matched to one.
func (m *Masker) Unmask(original, edited string) (_ string, restored int, ok bool) {
	blanked := []byte(original)
	if !strings.Contains(edited, Placeholder) || !m.Blank(blanked) {
		return edited, 0, true
	}
	olds, news := runsIn(string(blanked), original), runsIn(edited, edited)
	sources := make([]*run, len(news))
	value := func(r *run) string { return original[r.start:r.end] }
	for _, key := range []func(string) string{strings.TrimSpace, withoutDecoration} {
		pairRuns(olds, news, sources, key, value)
	}
	for i, r := range news {
		if len(olds) == len(news) && sources[i] == nil && !olds[i].used && withoutDecoration(olds[i].after) == withoutDecoration(r.after) {
			sources[i], olds[i].used = olds[i], true
		}
	}

	var out strings.Builder
	copied := 0
	for i, r := range news {
		if sources[i] != nil && sources[i].secret {
			out.WriteString(edited[copied:r.start] + value(sources[i]))
			copied, restored = r.end, restored+1
		}
	}
	out.WriteString(edited[copied:])
	lost := slices.ContainsFunc(olds, func(r *run) bool { return r.secret && !r.used && !strings.Contains(edited, value(r)) })
	return out.String(), restored, !lost || !slices.Contains(sources, nil)
}

// pairRuns finds the source of each new run that lacks one, among the unused old runs with the same key.
func pairRuns(olds, news, sources []*run, key func(string) string, value func(*run) string) {
	offered, wanting := map[string][]*run{}, map[string][]int{}
	for _, r := range olds {
		if !r.used {
			offered[key(r.before)] = append(offered[key(r.before)], r)
		}
	}
	for i, r := range news {
		if sources[i] == nil {
			wanting[key(r.before)] = append(wanting[key(r.before)], i)
		}
	}
	for before, indexes := range wanting {
		from := offered[before]
		alike := len(from) > 0 && before != "" && !slices.ContainsFunc(from, func(r *run) bool { return value(r) != value(from[0]) })
		if !alike && len(from) != len(indexes) {
			continue
		}
		for n, i := range indexes {
			sources[i] = from[min(n, len(from)-1)]
		}
		for _, r := range from {
			r.used = true
		}
	}
}

// withoutDecoration leaves out what people add to a line without making it another.
func withoutDecoration(s string) string {
	return strings.TrimPrefix(strings.Map(func(r rune) rune {
		if strings.ContainsRune(" \t\r\"'#\ufeff", r) {
			return -1
		}
		return r
	}, s), "export")
}

// runsIn takes a text whose secrets are blanked, and the same with its secrets.
func runsIn(blanked, plain string) (runs []*run) {
	for at := 0; at < len(blanked); at++ {
		start := at
		for at < len(blanked) && blanked[at] == '*' {
			at++
		}
		if secret := blanked[start:at] != plain[start:at]; secret || at-start >= len(Placeholder) {
			runs = append(runs, &run{span: span{start, at}, secret: secret})
		}
	}
	for i, r := range runs {
		from, to := 0, len(blanked)
		if i > 0 {
			from = runs[i-1].end
		}
		if i+1 < len(runs) {
			to = runs[i+1].start
		}
		r.before = blanked[from:r.start]
		r.before = r.before[strings.LastIndexByte(r.before, '\n')+1:]
		r.after, _, _ = strings.Cut(blanked[r.end:to], "\n")
	}
	return runs
}
