package config

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestASecretIsMaskedWithoutItsPrefix(t *testing.T) {
	t.Setenv("MASKED_KEY", "a-made-up-key")
	masker := MaskerOf([]Secret{{}, {Env: "NO_SUCH_KEY"}, {Env: "MASKED_KEY", Prefix: "Bearer "}})
	assert.Equal(t, "*** or Bearer ***", masker.Mask("a-made-up-key or Bearer a-made-up-key"))
}
