package threads

import (
	"bytes"
	"errors"
	"io"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func pipe(t *testing.T) (r, w *os.File) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	return r, w
}

// There are more pipes than turns, and each writer fills its pipe many times.
func TestWaitingForAPipeTakesNoTurn(t *testing.T) {
	sent := bytes.Repeat([]byte("0123456789"), 100_000)
	var copies sync.WaitGroup
	for range 4 * quickSlots {
		r, w := pipe(t)
		copies.Go(func() {
			n, err := Polled(w).Write(sent)
			assert.Equal(t, len(sent), n)
			assert.NoError(t, errors.Join(err, w.Close()))
		})
		copies.Go(func() {
			got, err := io.ReadAll(Polled(r))
			assert.True(t, bytes.Equal(sent, got))
			assert.NoError(t, err)
		})
	}
	copies.Wait()
	assert.Empty(t, Quick)
}

func TestPolledKeepsDeadlinesAndErrors(t *testing.T) {
	r, w := pipe(t)
	require.NoError(t, r.SetReadDeadline(time.Now().Add(time.Millisecond)))
	_, err := Polled(r).Read(make([]byte, 1))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, r.Close())
	n, err := Polled(w).Write([]byte("unread"))
	require.Error(t, err)
	assert.Zero(t, n)
}

func TestAsideFreesTheTurn(t *testing.T) {
	limiter := make(Limiter, 1)
	limiter.Do(func() {
		var err error
		limiter.Without(func() {
			limiter.Do(limiter.Yield)
			err = io.EOF
		})
		require.ErrorIs(t, err, io.EOF)
		assert.Len(t, limiter, 1)
	})
	assert.Empty(t, limiter)
}
