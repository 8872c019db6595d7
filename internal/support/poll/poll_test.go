package poll_test

import (
	"context"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"sandbox-mcp/internal/support/poll"
)

func TestWhileEndsWithTheFirstFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		checks := 0
		ctx, stop := poll.While(t.Context(), time.Second, func(context.Context) error {
			checks++
			if checks == 3 {
				return io.EOF
			}
			return nil
		})
		assert.False(t, poll.Closed(ctx.Done()))
		<-ctx.Done()
		stop()
		assert.Equal(t, 3, checks)
		assert.ErrorIs(t, context.Cause(ctx), io.EOF)
	})
}
