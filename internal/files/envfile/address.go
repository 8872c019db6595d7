package envfile

import (
	"regexp"
	"strings"
	"sync"
	"unicode"
)

// removedToken stands for a token in a path. The address stays, or a tool would turn to a public registry.
const removedToken = "TOKEN-REMOVED"

type addressForms struct{ address, service, hex *regexp.Regexp }

var knownAddresses = sync.OnceValue(func() addressForms {
	return addressForms{
		address: regexp.MustCompile(`https?://[^\s?,|"'<]+`),
		// What comes before the token at Gemfury, Cloudsmith, packagecloud, MyGet and conda's servers.
		service: regexp.MustCompile(`(?:\.fury\.io|//dl\.cloudsmith\.io|packagecloud\.io/priv|myget\.org/.*/auth|/t|/token)$`),
		hex:     regexp.MustCompile(`^[0-9a-fA-F]{32,}$`),
	}
})

// WithoutPathTokens replaces the tokens in the paths of a text's web addresses. It knows one by its
// form, by its place in a service's addresses, or by its being long and random.
func WithoutPathTokens(text string) string {
	if !strings.Contains(text, "://") {
		return text
	}
	forms := knownAddresses()
	return forms.address.ReplaceAllStringFunc(text, func(address string) string {
		const firstOfPath, minAtService, minAnywhere = 3, 12, 20
		parts := strings.Split(address, "/")
		for i := firstOfPath; i < len(parts); i++ {
			part := parts[i]
			if len(part) < minAtService {
				continue
			}
			// An account's name can be in the token's place, and is in lower case.
			placed := strings.ContainsFunc(part, isDigitOrUpper) && forms.service.MatchString(strings.Join(parts[:i], "/"))
			if placed || forms.hex.MatchString(part) || len(part) >= minAnywhere && looksRandom(part) || known().token.MatchString(part) {
				parts[i] = removedToken
			}
		}
		return strings.Join(parts, "/")
	})
}

func isDigitOrUpper(r rune) bool { return unicode.IsDigit(r) || unicode.IsUpper(r) }

// looksRandom reports whether a word mixes both cases and digits more often than a name does.
func looksRandom(word string) bool {
	changes, seen, last := 0, map[int]bool{}, 0
	for _, r := range word {
		for class, is := range []func(rune) bool{unicode.IsLower, unicode.IsUpper, unicode.IsDigit} {
			if is(r) {
				if class != last {
					changes++
				}
				seen[class], last = true, class
			}
		}
	}
	return len(seen) == 3 && 5*changes >= 2*len(word)
}
