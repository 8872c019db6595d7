package native

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/test/testenv"
)

// A script stands in for systemd, and a folder of plain files for the kernel's.
func TestLimitsComeFromAScope(t *testing.T) {
	dir, m := t.TempDir(), &machine{tb: t}
	root, membership := dir+"/cgroup", dir+"/membership"
	scope := root + "/app.slice/sandbox-mcp-42.scope"
	m.put(root+"/app.slice/terminal.scope/memory.max", "max")
	m.put(membership, "0::/app.slice/terminal.scope\n")
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	resources := provider.Resources{Memory: 1 << 30, CPUs: 0.5, PIDs: 64}

	testenv.WriteProgram(t, dir+"/busctl", []byte("#!/bin/sh\necho Failed to connect to bus >&2; exit 1"))
	groups, notes := limitInScope(root, membership, 42, resources)
	assert.Empty(t, groups)
	require.Len(t, notes, 2)
	assert.Regexp(t, "memory 1024 MiB is not in force.*Failed to connect.*enable-linger", notes[0])
	assert.NoDirExists(t, scope)

	testenv.WriteProgram(t, dir+"/busctl", []byte(`#!/bin/sh
cd "${0%/*}"; echo "$*" >call; mkdir "cgroup/app.slice/$8"; touch "cgroup/app.slice/$8/memory.max"; echo "0::/app.slice/$8" >membership`))
	groups, notes = limitInScope(root, membership, 42, resources)
	assert.Contains(t, read(dir+"/call"), "fail 7 PIDs au 1 42 Delegate b true CollectMode s inactive-or-failed "+
		"MemoryMax t 1073741824 MemorySwapMax t 0 CPUQuotaPerSecUSec t 500000 TasksMax t 64 0")
	assert.Equal(t, []group{{Path: scope}}, groups)
	require.Len(t, notes, 1)
	assert.Regexp(t, "cpus 0.5 is not in force.*no cpu controller", notes[0])
}
