package gitrepo

import (
	"slices"
	"strings"
)

// scrubURLs removes the credentials from every URL in text. Over HTTP a user name alone is often a
// token, and so is a query; other schemes need their user name.
func scrubURLs(text string) string {
	var out strings.Builder
	for {
		before, after, found := strings.Cut(text, "://")
		if out.WriteString(before); !found {
			return out.String()
		}
		scheme := strings.ToLower(before[max(0, len(before)-len("https")):])
		overHTTP := scheme == "https" || strings.HasSuffix(scheme, "http")
		authority := after[:endOf(after, "/ \t\r\n")]
		out.WriteString("://")
		if at := strings.LastIndexByte(authority, '@'); at >= 0 {
			if user, _, _ := strings.Cut(authority[:at], ":"); !overHTTP {
				out.WriteString(user + "@")
			}
			after = after[at+1:]
		}
		end := endOf(after, "? \t\r\n\"'")
		// Stop before any URL that follows with no space between.
		if next := strings.Index(after[:end], "://"); next >= 0 {
			end = max(0, next-len("https"))
		}
		out.WriteString(after[:end])
		if text = after[end:]; overHTTP && strings.HasPrefix(text, "?") {
			text = text[endOf(text, " \t\r\n\"'"):]
		}
	}
}

func endOf(text, stops string) int {
	if i := strings.IndexAny(text, stops); i >= 0 {
		return i
	}
	return len(text)
}

func containsAny(text string, words ...string) bool {
	text = strings.ToLower(text)
	return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(text, word) })
}

// isSecret reports whether a setting holds a credential or leads to one.
func (s setting) isSecret() bool {
	switch s.key {
	case "extraheader", "cookiefile", "sslkey", "sslcert", "proxysslkey", "proxysslcert", "proxy", "key", "auth", "pat":
		return true
	}
	if s.section == "alias" {
		return containsAny(s.value, "token", "password", "secret", "bearer ", "authorization", "apikey", "api_key", "api-key",
			"ghp_", "github_pat_", "glpat-", "curl -u", "--user ")
	}
	return s.section == "credential" || strings.HasSuffix(s.key, "pass") ||
		containsAny(s.key, "token", "password", "passwd", "secret", "apikey", "api-key")
}

// needsHost reports whether a repository's setting would override the sandbox's home with something that
// works only on the host.
func (s setting) needsHost() bool {
	return (s.key == "gpgsign" || s.key == "forcesignannotated") && s.value != "false" ||
		s.is("core", "excludesfile") && (strings.HasPrefix(s.value, "/") || strings.HasPrefix(s.value, "~"))
}

// scrubbed returns the settings that a sandbox may have.
func (c config) scrubbed() config {
	var kept config
	for _, s := range c {
		if !s.isSecret() && !s.needsHost() {
			s.subsection, s.value = scrubURLs(s.subsection), scrubURLs(s.value)
			kept = append(kept, s)
		}
	}
	return kept
}

// scrubConfig returns a configuration file as it is, unless something must go. Then comments go too,
// since a credential may have been commented out.
func scrubConfig(text string) string {
	c, whole := parseConfig(text)
	kept := c.scrubbed()
	if whole && slices.Equal(c, kept) && scrubURLs(text) == text && !containsAny(text, "extraheader") {
		return text
	}
	return string(kept.encode())
}
