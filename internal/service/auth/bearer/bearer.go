// Package bearer is the form of the tokens that open a door: a prefix that names the door, the id of
// the token's record, and a random secret. Only a token's hash is stored, and is compared in constant time.
package bearer

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"net/http"
	"strings"
)

const (
	idLength     = 12
	secretLength = 32 // 160 random bits, which need no slow hash
	alphabet     = "abcdefghijklmnopqrstuvwxyz234567"
)

func random(length int) string { return strings.ToLower(rand.Text() + rand.Text())[:length] }

// NewID returns the id for a new record.
func NewID() string { return random(idLength) }

// New returns a new token of a record.
func New(prefix, id string) string { return prefix + id + random(secretLength) }

// ID returns the record that a token names, or "" if [New] cannot have made it with this prefix.
func ID(prefix, token string) string {
	rest, ours := strings.CutPrefix(token, prefix)
	if !ours || len(rest) != idLength+secretLength || strings.Trim(rest, alphabet) != "" {
		return ""
	}
	return rest[:idLength]
}

// A Hash is what is kept of a token: its SHA-256 in hex. It is part of the state format.
type Hash string

// Sum returns a token's hash.
func Sum(token string) Hash {
	sum := sha256.Sum256([]byte(token))
	return Hash(hex.EncodeToString(sum[:]))
}

// Matches reports whether h is the hash of this token.
func (h Hash) Matches(token string) bool {
	return subtle.ConstantTimeCompare([]byte(h), []byte(Sum(token))) == 1
}

// Of returns the token in a request's Authorization header, or "".
func Of(r *http.Request) string {
	if scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		return strings.TrimSpace(token)
	}
	return ""
}
