package service

import (
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestFormerSecretsAreBounded(t *testing.T) {
	var memory valueHistory
	var values []string
	for i := range 2 * maxFormerSecrets {
		values = memory.with([]string{"steady", strconv.Itoa(i)})
	}
	assert.Len(t, values, 2+maxFormerSecrets)
	assert.Subset(t, values, []string{"steady", strconv.Itoa(maxFormerSecrets - 1)})
	assert.NotContains(t, values, strconv.Itoa(maxFormerSecrets-2))

	for i := range 4 {
		values = memory.with([]string{strings.Repeat(strconv.Itoa(i), maxFormerSecretBytes/2)})
	}
	assert.Len(t, values, 3)
}
