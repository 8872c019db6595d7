package mask

import (
	"slices"
	"strings"
)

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
