package cli

import (
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

func TestAHeldConnectionIsAskedAboutOnTheTerminal(t *testing.T) {
	testenv.NeedProgram(t, "curl")
	origin := testenv.Origin(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") }))
	u := sandboxUser(t, fmt.Sprintf("policy: {default: allow, hosts: {ask: [%q]}}", origin.Listener.Addr()))
	line := fmt.Sprintf(`curl -fsS %s; read -r typed; echo "[$typed]"`, origin.URL)

	for _, flags := range [][]string{{"--sandbox", "lines"}, {"--sandbox", "keys", "--tty"}} {
		c := newConsole(t)
		cmd := c.start(u.command(append(append([]string{"exec"}, flags...), "--", line)...))
		c.await("for the command: curl -fsS")
		c.await("[n]o: ")
		c.press("meant for the command\n")
		c.await("command\r\nApprove?")
		c.press("y\x1b[121;1:3u\n") // with the report of a released key
		c.await("hello")
		c.press("mine\n")
		c.await("[mine]")
		assert.Zero(t, exitCode(cmd))
	}

	c := newConsole(t)
	cmd := c.start(u.command("exec", "--", "curl -fsS "+origin.URL))
	c.await("[n]o: ")
	c.press("n\n")
	assert.NotZero(t, exitCode(cmd))
	c.await("was refused by the user")
}

func TestAQuestionOnTheTerminalEndsWithItsCommand(t *testing.T) {
	testenv.NeedProgram(t, "curl")
	origin := testenv.Origin(t, http.NotFoundHandler())
	u := sandboxUser(t, fmt.Sprintf("policy: {default: allow, hosts: {ask: [%q]}}", origin.Listener.Addr()))
	line := fmt.Sprintf(`curl -fsS %s & until test -e go; do sleep 0.05; done; kill $!; echo "gave" "up"; exit 7`, origin.URL)

	for _, flags := range [][]string{{"--sandbox", "lines"}, {"--sandbox", "keys", "--tty"}} {
		c := newConsole(t)
		cmd := c.start(u.command(append(append([]string{"exec"}, flags...), "--", line)...))
		c.await("[n]o: ")
		require.NoError(t, u.command("exec", flags[0], flags[1], "--", "touch go").Run())
		c.await("gave up")
		assert.Equal(t, 7, exitCode(cmd))
	}
}
