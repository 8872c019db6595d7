package cli

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/test/testenv"
)

// Those in testdata/host need no sandbox, so they run on any system.
func TestHostScripts(t *testing.T) { runScripts(t, "testdata/host") }

func TestSandboxScripts(t *testing.T) {
	testenv.Slow(t)
	testenv.NeedNamespaces(t)
	runScripts(t, "testdata/sandbox")
}

// runScripts runs each script in $WORK/project, with a home and a state folder of its own.
func runScripts(t *testing.T, dir string) {
	t.Helper()
	binary, reporting := testenv.BinaryUnderTest(t), testenv.ReportingEnv(t)
	testscript.Run(t, testscript.Params{
		Dir: dir,
		Setup: func(env *testscript.Env) error {
			u, err := newUser(binary, env.WorkDir, reporting)
			env.Vars, env.Cd = append(env.Vars, u.environ...), u.project
			env.Defer(u.removeSandboxes)
			return err
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"sm": runProgram, "exits": expectExit, "field": keepField},
	})
}

// A user has the program, a project, and folders that no other test shares.
type user struct {
	binary, project string
	environ         []string
}

func newUser(binary, root string, reporting []string) (user, error) {
	u := user{binary: filepath.Join(root, "bin", program), project: filepath.Join(root, "project")}
	u.environ = append([]string{
		"HOME=" + filepath.Join(root, "home"), "SANDBOX_MCP_STATE_DIR=" + filepath.Join(root, "state"),
		"PATH=" + filepath.Dir(u.binary) + ":/usr/local/bin:/usr/bin:/bin", "TERM=xterm",
	}, reporting...)
	var err error
	for _, folder := range []string{"bin", "home", "project"} {
		err = errors.Join(err, os.MkdirAll(filepath.Join(root, folder), 0o755))
	}
	return u, errors.Join(err, os.Symlink(binary, u.binary))
}

func (u user) command(args ...string) *exec.Cmd {
	cmd := exec.Command(u.binary, args...)
	cmd.Dir, cmd.Env = u.project, u.environ
	return cmd
}

// removeSandboxes ends the guests, which would outlive their folders by a few seconds.
func (u user) removeSandboxes() {
	listed, _ := u.command("ls", "--json").Output()
	var list service.ListResult
	_ = json.Unmarshal(listed, &list)
	for _, s := range list.Sandboxes {
		_ = u.command("rm", "--force", s.Name).Run()
	}
}

// runProgram is `sm ARGS...`, which must succeed.
func runProgram(ts *testscript.TestScript, _ bool, args []string) {
	ts.Check(ts.Exec(program, args...))
}

// expectExit is `exits CODE ARGS...`.
func expectExit(ts *testscript.TestScript, _ bool, args []string) {
	err := ts.Exec(program, args[1:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || strconv.Itoa(exit.ExitCode()) != args[0] {
		ts.Fatalf("want exit code %s, got %v", args[0], err)
	}
}

// keepField is `field NAME`: it sets $NAME to that field of the JSON just printed.
func keepField(ts *testscript.TestScript, _ bool, args []string) {
	var object map[string]json.RawMessage
	ts.Check(json.Unmarshal([]byte(ts.ReadFile("stdout")), &object))
	if object[args[0]] == nil {
		ts.Fatalf("there is no field %s", args[0])
	}
	ts.Setenv(args[0], strings.Trim(string(object[args[0]]), `"`))
}
