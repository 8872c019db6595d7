package testenv

import (
	"os"
	"syscall"
	"testing"
)

// WriteProgram writes a file that can be run at once. A process that forked while it was open for
// writing would keep it from running, so no other test forks meanwhile.
func WriteProgram(tb testing.TB, path string, content []byte) {
	tb.Helper()
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	if err := os.WriteFile(path, content, 0o755); err != nil {
		tb.Fatal(err)
	}
}
