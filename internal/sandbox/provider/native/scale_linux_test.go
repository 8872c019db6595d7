package native

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/test/testenv"
)

// realMachine has the product's own binary as the guest, and this user's toolchains and caches.
func realMachine(b *testing.B) (*machine, *Provider) {
	m := newMachine(b)
	m.options.Binary, m.options.Environ = testenv.Binary(b), os.Environ()
	return m, m.provider()
}

// BenchmarkFirstCommand times a provider's first sandbox, and later ones that find a spare process ready.
func BenchmarkFirstCommand(b *testing.B) {
	for _, name := range []string{"cold", "spare"} {
		b.Run(name, func(b *testing.B) {
			m, provider := realMachine(b)
			for b.Loop() {
				b.StopTimer()
				if name == "cold" {
					provider = m.provider()
				}
				time.Sleep(50 * time.Millisecond)
				m.spec.ID = providertest.NewID()
				b.StartTimer()
				providertest.Start(b, provider, m.spec).Sh("true")
			}
		})
	}
}

// BenchmarkIdleMemory leaves b.N sandboxes running. Only root may read their memory maps.
func BenchmarkIdleMemory(b *testing.B) {
	testenv.NeedRoot(b)
	m, provider := realMachine(b)
	for b.Loop() {
		m.spec.ID = providertest.NewID()
		providertest.Start(b, provider, m.spec).Sh("true")
	}
	time.Sleep(time.Second) // They are idle now.
	locks, err := filepath.Glob(m.options.StateDir + "/native/*/alive")
	require.NoError(b, err)
	total := 0
	for _, path := range locks {
		file, err := os.Open(path)
		require.NoError(b, err)
		lock := unix.Flock_t{Type: unix.F_WRLCK}
		require.NoError(b, unix.FcntlFlock(file.Fd(), unix.F_GETLK, &lock))
		require.NoError(b, file.Close())
		_, rest, _ := strings.Cut(read(fmt.Sprintf("/proc/%d/smaps_rollup", lock.Pid)), "Pss:")
		var kilobytes int
		_, err = fmt.Sscan(rest, &kilobytes)
		require.NoError(b, err)
		total += kilobytes
	}
	b.ReportMetric(float64(total)/1000/float64(len(locks)), "MB-PSS/sandbox")
}
