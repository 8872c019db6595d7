package envfile

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestWithoutPathTokens(t *testing.T) {
	for form, token := range map[string]string{
		"https://npm-proxy.fury.io/%s/me/":             "1abcde-fghijklm",
		"index=https://dl.cloudsmith.io/%s/org/repo/":  "abcdEfghijklmnop",
		"https://conda.example/t/%s/channel":           "ab-12345678-abcd",
		"https://www.myget.org/F/feed/auth/%s/npm/":    "01234567-89ab-cdef-0123-456789abcdef",
		"https://a.example,https://b.example/%s|off":   "ghp_" + strings.Repeat("a", 36),
		"<url>https://mirror.example/%s</url>":         strings.Repeat("0f", 16),
		"index = 'sparse+https://mirror.example/%s/x'": "q7Zr2LmX9vKd4TnB8wYc",
	} {
		assert.Equal(t, fmt.Sprintf(form, removedToken), WithoutPathTokens(fmt.Sprintf(form, token)))
	}
	for _, plain := range []string{
		"https://pypi.fury.io/some-long-account/", "https://dl.cloudsmith.io/public/org/repo/",
		"https://mirror.example/artifactory/api/npm/MyCompanyPackages2024Release/",
		"https://mirror.example/01234567-89ab-cdef-0123-456789abcdef/_packaging/feed", "file:///srv/" + strings.Repeat("0f", 16),
	} {
		assert.Equal(t, plain, WithoutPathTokens(plain))
	}
}
