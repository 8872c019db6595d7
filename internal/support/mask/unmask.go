package mask

import (
	"slices"
	"strings"
)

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
