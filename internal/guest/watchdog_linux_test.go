package guest_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
)

func TestTheGuestHoldsAPIDLimitThatTheKernelDoesNot(t *testing.T) {
	s := guesttest.New(t, guest.Options{Linger: true, PIDs: 120}).Connect(t)
	bystander := background(t, s, wire.ExecRequest{Command: "sleep 600"})
	result := call(t, s, wire.Exec, wire.ExecRequest{Command: "for n in $(seq 150); do sleep 600 & done; wait"})
	require.Len(t, result.Limits, 1)
	assert.Regexp(t, "stopped.*PID limit of 120.*resources.pids", result.Limits[0])
	assert.True(t, call(t, s, wire.ProcessOutput, wire.OutputRequest{Process: bystander}).Running)
}

func TestTheGuestHoldsAMemoryLimitThatTheKernelDoesNot(t *testing.T) {
	s := guesttest.New(t, guest.Options{Linger: true}).Connect(t)
	call(t, s, wire.SetQuota, wire.Quota{Memory: 50 << 20})
	assert.Contains(t, call(t, s, wire.Info, wire.None{}).Notes[0], "checks its memory")
	result := call(t, s, wire.Exec, wire.ExecRequest{Command: "(head -c 100000000 /dev/zero; sleep 600) | tail"})
	require.Len(t, result.Limits, 1)
	assert.Regexp(t, "stopped.*memory limit.*resources.memory", result.Limits[0])
}
