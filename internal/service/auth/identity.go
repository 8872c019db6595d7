package auth

import (
	"net/url"
	"strings"
	"unicode"
	"unicode/utf8"

	"sandbox-mcp/internal/support/errs"
)

const maxName = 128

// An Identity is a user, in an organisation or in none. The same name in two organisations is two users.
type Identity struct {
	User string `json:"user"`
	Org  string `json:"org,omitempty"`
}

// Check refuses an identity that a token cannot have.
func (i Identity) Check() error {
	if i.User == "" {
		return errs.InvalidArgument.Errorf("no user is named; give --user NAME")
	}
	for _, name := range []string{i.User, i.Org} {
		hidden := strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) })
		if hidden || len(name) > maxName || !utf8.ValidString(name) || strings.TrimSpace(name) != name {
			return errs.InvalidArgument.Errorf("%.80q cannot name a user or an organisation: use up to %d bytes of printable text, with no space at either end", name, maxName)
		}
	}
	return nil
}

// Tenant returns the name under which the identity's state is stored, which is part of the state format.
// No two identities share one, since a slash in a name is escaped. Only the zero identity gives "".
func (i Identity) Tenant() string {
	if i.Org == "" {
		return url.PathEscape(i.User)
	}
	return url.PathEscape(i.Org) + "/" + url.PathEscape(i.User)
}
