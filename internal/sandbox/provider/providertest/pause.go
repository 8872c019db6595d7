package providertest

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
)

// pause has a scan stop the commands. They must go on though the host never finishes that scan, and one
// that was stopped before must stay so.
func pause(t *testing.T, f fixture) {
	box := Start(t, f.provider, f.spec())
	for _, command := range []string{
		`trap 'touch resumed' CONT; touch ready; while :; do sleep 0.05; done`,
		`echo $$ > stopped; kill -STOP $$; touch woken`,
	} {
		_, err := wire.Exec.Call(t.Context(), box.Session, wire.ExecRequest{Command: command, Background: true})
		require.NoError(t, err)
	}
	const isStopped = `grep -qs '^State:.T' /proc/$(cat stopped)/status`
	box.Sh(`until test -e ready && test -s stopped && ` + isStopped + `; do sleep 0.05; done`)

	scanned, err := wire.Scan(t.Context(), box.Session, wire.ScanRequest{Changing: []string{"ready"}})
	require.NoError(t, err)
	defer scanned.Close()
	box.Sh(`until test -e resumed; do sleep 0.05; done`)
	assert.Zero(t, box.Try(isStopped+` && test ! -e woken`).ExitCode)
}
