package ignore

import "strings"

// Exactly returns the pattern that matches one path and no other.
func Exactly(path string) string {
	return "/" + strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, ` `, `\ `).Replace(path)
}
