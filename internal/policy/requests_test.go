package policy

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRequestRules(t *testing.T) {
	rules := RequestRules{Reads: Allow, Writes: Deny, Lists: Lists{
		Allow: []string{"POST /repos/*/*/issues", "PUT /@acme/**", "* /scratch/**"},
		Ask:   []string{"DELETE /scratch/keep"},
		Deny:  []string{"GET /admin", "* /repos/acme/Vault"},
	}}
	for want, requests := range map[Decision][]string{
		Allow: {"GET /", "GET /administration", "GET /compare/a...b", "GET /100%25", "POST /repos/a/b/issues", "PUT /@acme%2fkit", "DELETE /scratch/a/b"},
		Ask:   {"DELETE /scratch/keep", "DELETE /scratch//KEEP/a"},
		Deny: {
			"POST /", "POST /repos/a/b/c/issues", "POST /repos/a/b/issues/1", "POST /REPOS/a/b/issues", "POST /repos/a/./issues", "POST /repos/a/b%252fc/issues",
			"POST /repos/acme/vault/issues", "GET /repos/acme/vault.git/info/refs",
			"GET /admin", "HEAD /admin", "GET /admin/", "GET //admin", "GET /./admin", "GET /ADMIN", "GET /%61dmin", "GET /%2561dmin", "GET /admin;x=1",
			"GET /admin.json", "GET /admin/users", "GET /admin%5cusers", "GET /admin%20", "GET /admin%00x", "GET /admin%3fx",
			"GET /a/../b", "PUT /scratch/%2e%2e/x", "PUT /scratch/..;/x", "PUT /scratch/..%5cx", "GET /%2525252525252e", "GET /%zz", "OPTIONS *",
		},
	} {
		for _, request := range requests {
			method, path, _ := strings.Cut(request, " ")
			reads := method == "GET" || method == "HEAD" || method == "OPTIONS"
			assert.Equal(t, want, rules.Judge(request, Request{Method: method, Path: path, Reads: reads}).Decision, request)
		}
	}
	everything := RequestRules{Reads: Allow, Lists: Lists{Deny: []string{"GET /**"}}}
	for _, path := range []string{"/", "/a", "/a/b"} {
		assert.Equal(t, Deny, everything.Judge(path, Request{Method: "GET", Path: path, Reads: true}).Decision, path)
	}
}
