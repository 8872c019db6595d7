package text

import (
	"fmt"
	"strings"
)

// Size spells a number of bytes for a person: "512 B", "1.5 KiB", "20 GiB".
func Size(bytes int64) string {
	if bytes < 1024 {
		return fmt.Sprintf("%d B", bytes)
	}
	value, unit := float64(bytes)/1024, 0
	for ; value >= 1023.95; unit++ { // what would round to 1024.0 takes the next unit
		value /= 1024
	}
	return fmt.Sprintf("%s %ciB", strings.TrimSuffix(fmt.Sprintf("%.1f", value), ".0"), "KMGTPE"[unit])
}

// Count spells a number of things whose plural ends in s: "1 file", "3 files".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Some names the first limit items of a list on one line, and counts the rest: "a, b and 3 more".
func Some(items []string, limit int) string {
	listed := Line(strings.Join(items[:min(len(items), limit)], ", "))
	if more := len(items) - limit; more > 0 {
		return fmt.Sprintf("%s and %d more", listed, more)
	}
	return listed
}
