// Package auth decides whether an HTTP request may come in, by its token and by its Host and Origin.
//
// There are two kinds of token. A team token identifies a user of a team's server, and a bridge token
// lets a sandbox call back to the host. Neither passes for the other. Only a token's hash is stored, and
// hashes are compared in constant time. Nothing is cached, so a revocation holds at once in every
// process that uses the same store.
package auth

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"net/http"
	"strings"

	"sandbox-mcp/internal/store/record"
)

// A token is a prefix, the id of its record, and a random secret. The prefix tells its kind, and lets a
// scanner for secrets recognise it.
const (
	TeamPrefix   = "sbxteam_"
	BridgePrefix = "sbxb_"

	idLength     = 12
	secretLength = 32 // 160 random bits, which need no slow hash
	alphabet     = "abcdefghijklmnopqrstuvwxyz234567"
)

func random(length int) string { return strings.ToLower(rand.Text() + rand.Text())[:length] }

// newToken returns a new token for the record with this id, and the hash to store there.
func newToken(prefix, id string) (string, Hash) {
	token := prefix + id + random(secretLength)
	return token, Sum(token)
}

// A tokenTable holds the records of one kind of token.
type tokenTable[T any] struct {
	record.Table[T]
	store       record.Store // its clock decides what has expired
	tokenPrefix string
	tenant      string
	idPrefix    string // comes before a token's id in the id of its record
}

// lookup returns the record that a token names, or nil if there is none or the token is malformed.
// The caller must still compare the token with the record's hash.
func (t tokenTable[T]) lookup(ctx context.Context, token string) (*T, error) {
	rest, ours := strings.CutPrefix(token, t.tokenPrefix)
	if !ours || len(rest) != idLength+secretLength || strings.Trim(rest, alphabet) != "" {
		return nil, nil
	}
	return t.Get(ctx, t.tenant, t.idPrefix+rest[:idLength])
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

// Bearer returns the token in a request's Authorization header, or "".
func Bearer(r *http.Request) string {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return ""
	}
	return strings.TrimSpace(token)
}
