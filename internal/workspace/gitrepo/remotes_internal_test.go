package gitrepo

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheHostOfARemote(t *testing.T) {
	for address, want := range map[string]string{
		"https://user:p%zz@example.com/a.git": "example.com 443",
		"http://example.com:8080/a":           "example.com 8080",
		"ssh://git@[::1]:2222/a":              "::1 2222",
		"git@example.com:a/b.git":             "example.com 22",
		"git@[::1]:a":                         "::1 22",
		"hg::https://example.com/a":           "example.com 443",
		"file:///srv/a":                       " 0",
		"../a:b":                              " 0",
	} {
		host, port := hostOf(address)
		assert.Equal(t, want, fmt.Sprint(host, " ", port), address)
	}
}
