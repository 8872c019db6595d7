package proc

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

func TestEveryShellRunsALongCommand(t *testing.T) {
	body := strings.Repeat("語 $x \"0123456789\\\n", 50_000)
	for _, shell := range []string{"bash", "sh", "busybox"} {
		t.Run(shell, func(t *testing.T) {
			command := exec.Cmd{Path: testenv.NeedProgram(t, shell), Args: shellArgv("sh", "cat <<'EOF'\n"+body+"EOF\necho $# $0")}
			out, err := command.Output()
			require.NoError(t, err)
			assert.Equal(t, "0 sh\n", strings.TrimPrefix(string(out), body))
		})
	}
}
