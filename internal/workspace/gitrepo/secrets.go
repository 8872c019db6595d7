package gitrepo

import (
	"regexp"
	"slices"
	"strings"
	"sync"
)

// scrubURLs removes the credentials from every URL in text. Over HTTP a user name alone is often a
// token, and so is a query; other schemes need their user name.
func scrubURLs(text string) string {
	var out strings.Builder
	for {
		before, after, found := strings.Cut(text, "://")
		out.WriteString(before)
		if !found {
			return out.String()
		}
		scheme := strings.ToLower(before[max(0, len(before)-len("https")):])
		overHTTP := scheme == "https" || strings.HasSuffix(scheme, "http")
		authority := after[:endOf(after, "/ \t\r\n")]
		out.WriteString("://")
		if at := strings.LastIndexByte(authority, '@'); at >= 0 {
			user, _, _ := strings.Cut(authority[:at], ":")
			if !overHTTP {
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

// credentialPattern matches a credential that is spelt out, as its last group. The mere word must not count, since
// looking for secrets is what many hooks and filters are for.
var credentialPattern = sync.OnceValue(func() *regexp.Regexp {
	const (
		name  = `(?i:token|passw(?:or)?d|passphrase|secret|(?:api|access|secret|private)[_-]?key|[_-]pass|[_-]pat)`
		value = `([\w+/@!%~-][\w+/=@!%~.:-]{3,})(?:["'\s;&|,)]|$)`
	)
	return regexp.MustCompile(strings.Join([]string{
		name + `=["']?` + value,
		name + `["']?\s*[:=]\s*["']` + value,
		`\s--?[\w-]*` + name + `\s+["']?` + value,
		`(?:\s--key[= ]|\bpass:|\bopenssl\s.*\s-[kK]\s+|\bcurl\s.*(?:-u|--user)\s+|(?i:\bbearer\s+|authorization:\s*(?:basic|token)\s+|-(?:token|key):\s*))["']?` + value,
		`://[^\s/:@]+:([^\s/@$]+)@`,
		`\b((?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|[sr]k_live_|npm_|AKIA|AIza)[\w-]{16,})`,
		`(hooks\.slack\.com/services/\w+/|PRIVATE KEY-----\s+[\w+/]{16})`,
	}, "|"))
})

// holdsCredential reports whether a command or a script seems to.
func holdsCredential(code string) bool {
	return slices.ContainsFunc(credentialPattern().FindAllStringSubmatch(code, -1), func(groups []string) bool {
		value := strings.ToLower(strings.Join(groups[1:], ""))
		isPlaceholder := slices.Contains([]string{"true", "false", "none", "null"}, value) || containsAny(value, "redacted", "removed", "xxxx")
		return !isPlaceholder && !strings.HasPrefix(value, "/") && !strings.HasPrefix(value, "~/") && !strings.HasPrefix(value, "--")
	})
}

// isSecret reports whether a setting holds a credential or leads to one.
func (s setting) isSecret() bool {
	switch s.key {
	case "extraheader", "cookiefile", "sslkey", "sslcert", "proxysslkey", "proxysslcert", "proxy", "key", "auth", "pat":
		return true
	}
	if s.isCommand() {
		return holdsCredential(s.value)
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
	// The LFS filter is set in the sandbox's home, where it can suit an image without git-lfs.
	kept := slices.DeleteFunc(c.scrubbed(), setting.isLFS)
	if whole && slices.Equal(c, kept) && scrubURLs(text) == text && !containsAny(text, "extraheader") {
		return text
	}
	return string(kept.encode())
}
