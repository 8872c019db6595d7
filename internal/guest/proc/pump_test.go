package proc

import (
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/poll"
)

// On a busy machine a command's grace can run out before its pump has read anything.
func TestALatePumpSeesTheEndBeforeItIsDrained(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	_, err = w.WriteString("sec")
	require.NoError(t, errors.Join(err, w.Close()))

	p := &pump{file: r, masker: mask.New("secret"), drained: make(chan struct{}), ended: make(chan struct{})}
	// What may start a secret is delivered last. From then on, no read gets a slot.
	p.deliver = func([]byte) {
		for range cap(threads.Quick) {
			threads.Quick.Enter()
		}
	}
	p.drain()
	go p.run()
	<-p.drained
	assert.True(t, poll.Closed(p.ended))
	for range cap(threads.Quick) {
		threads.Quick.Leave()
	}
}
