package text

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestPlain(t *testing.T) {
	for output, want := range map[string]string{
		"a\tb\x00語\r\n":                                 "a\tb\x00語\r\n",
		"\x1b[1;32m1\x1b[0m passed\r\n":                 "1 passed\n",
		"\x1b]8;;http://a\x1b\\link\x1b]8;;\a\x1b(B\n":  "link\n",
		"\x1b[?25l⠙\x1b[1G\x1b[0K⠹\x1b[1G\x1b[0Kdone\n": "done\n",
		"10%\r50%\r100%\r\nnext":                        "[2 overwritten] 100%\nnext",
		"N\bNA\bA_\bM\a":                                "NAM",
		"\x1b]0;no end\nkept\a\x1b\n":                   "0;no end\nkept\n",
	} {
		assert.Equal(t, want, Plain(output), "%q", output)
	}
}
