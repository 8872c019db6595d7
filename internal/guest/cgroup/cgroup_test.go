package cgroup

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
)

func TestBothVersions(t *testing.T) {
	for membership, c := range map[string]struct{ before, after map[string]string }{
		"0::/box\n": {
			before: map[string]string{
				"box/memory.max": "134217728\n", "box/pids.max": "64\n", "box/cpu.max": "150000 100000\n",
				"box/memory.events": "max 9\noom 1\noom_kill 1\n", "box/pids.events": "max 0\n",
			},
			after: map[string]string{"box/memory.events": "max 9\noom 2\noom_kill 2\n", "box/pids.events": "max 5\n"},
		},
		"4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n2:pids:/docker/a\n1:name=systemd:/\n": {
			before: map[string]string{
				"memory/memory.limit_in_bytes": "134217728\n", "pids/pids.max": "64\n",
				"cpu,cpuacct/cpu.cfs_quota_us": "150000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
				"memory/memory.oom_control": "oom_kill_disable 0\noom_kill 0\n", "pids/pids.events": "max 0\n",
			},
			after: map[string]string{"memory/memory.oom_control": "oom_kill_disable 0\noom_kill 1\n", "pids/pids.events": "max 1\n"},
		},
	} {
		mount := t.TempDir()
		write := func(files map[string]string) {
			for name, content := range files {
				require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(mount, name)), 0o755))
				require.NoError(t, os.WriteFile(filepath.Join(mount, name), []byte(content), 0o644))
			}
		}
		write(c.before)
		group := New(Find(mount, membership))
		assert.Equal(t, wire.Limits{Memory: 128 << 20, CPUs: 1.5, PIDs: 64}, group.Limits())
		before := group.Hits()
		assert.Empty(t, group.HitSince(before))
		write(c.after)
		sentences := group.HitSince(before)
		require.Len(t, sentences, 2)
		assert.Contains(t, sentences[0], "memory limit of 128 MiB")
		assert.Contains(t, sentences[1], "PID limit of 64")
		group.Close()
	}
}

func TestNoCgroups(t *testing.T) {
	group := New(Find(t.TempDir(), "4:memory:/\n"))
	defer group.Close()
	assert.Zero(t, group.Limits())
	assert.Empty(t, group.HitSince(group.Hits()))
}
