package autoimage

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// Numbers are the parts of a version, such as 3 and 12.
type numbers []int

// parseVersion returns the numbers that a text starts with.
func parseVersion(s string) (v numbers) {
	for part := range strings.SplitSeq(s, ".") {
		n, err := strconv.ParseUint(part, 10, 16)
		if err != nil {
			break
		}
		v = append(v, int(n))
	}
	return v
}

func (v numbers) String() string {
	parts := make([]string, len(v))
	for i, n := range v {
		parts[i] = strconv.Itoa(n)
	}
	return strings.Join(parts, ".")
}

// A versionRange is a list of alternatives, each with bounds that must all hold. It covers the notations of npm, Python
// and Poetry, which no one library does. Images are tagged by series, such as Python 3.12, so only series are compared.
type versionRange [][]bound

type bound struct {
	operator string
	version  numbers
}

// maxBounds keeps a range short enough to quote.
const maxBounds = 8

var boundPattern = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?:^|[\s,])(>=|<=|===?|!=|~=|[<>=^~])?\s*v?(\d+(?:\.\d+){0,2})`)
})

// parseRange returns nothing for a text with no version, such as "stable" or "lts/*".
func parseRange(s string) (r versionRange) {
	for alternative := range strings.SplitSeq(s, "||") {
		if from, to, isSpan := strings.Cut(alternative, " - "); isSpan {
			alternative = ">=" + from + " <=" + to
		}
		var bounds []bound
		for _, match := range boundPattern().FindAllStringSubmatch(alternative, maxBounds) {
			if v := parseVersion(match[2]); len(v) > 0 {
				bounds = append(bounds, bound{match[1], v})
			}
		}
		if len(bounds) > 0 && len(r) < maxBounds {
			r = append(r, bounds)
		}
	}
	return r
}

func (r versionRange) String() string {
	var alternatives []string
	for _, bounds := range r {
		var parts []string
		for _, b := range bounds {
			parts = append(parts, b.operator+b.version.String())
		}
		alternatives = append(alternatives, strings.Join(parts, " "))
	}
	return strings.Join(alternatives, " || ")
}

// allows reports whether some release of a series is in the range.
func (r versionRange) allows(series numbers) bool {
	return slices.ContainsFunc(r, func(bounds []bound) bool {
		return !slices.ContainsFunc(bounds, func(b bound) bool { return !b.allows(series) })
	})
}

func (b bound) allows(series numbers) bool {
	// compare looks at no more than the first n numbers.
	compare := func(n int) int {
		n = min(n, len(series), len(b.version))
		return slices.Compare(series[:n], b.version[:n])
	}
	order, finer := compare(len(series)), b.version[min(len(series), len(b.version)):]
	switch b.operator {
	case ">=":
		return order >= 0
	case ">":
		return order > 0 || order == 0 && len(finer) > 0
	case "<=":
		return order <= 0
	case "<":
		return order < 0 || order == 0 && slices.ContainsFunc(finer, func(n int) bool { return n > 0 })
	case "!=":
		return order != 0 || len(finer) > 0
	case "^":
		return order >= 0 && compare(1) == 0
	case "~=":
		return order >= 0 && compare(len(b.version)-1) == 0
	default:
		return order == 0
	}
}
