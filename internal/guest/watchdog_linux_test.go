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
