package doctor

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

const debFolder = "../../../deploy/deb/"

// The parser of these tests only compiles a profile, and loads none into the kernel.
const parserVariable = "SANDBOX_MCP_TEST_APPARMOR"

func TestTheProfileMatchesOnlyItsProgram(t *testing.T) {
	parser := testenv.NeedEnv(t, parserVariable)
	for _, binary := range []string{
		packagedBinary, "/home/a b/go/bin/sandbox-mcp", `/a/[x]/*/?/{b,c}/^/@{HOME}/s`, `/"q"/back\slash/\x41/it's #1/$(s)`, "/José/line\nEND\n/s",
	} {
		_, profile := appArmorProfile(binary)
		cmd := exec.Command(parser, "--dump=dfa-states")
		cmd.Stdin = strings.NewReader(profile)
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		assert.Equal(t, binary, onlyMatch(t, string(out)), profile)
	}
}

// onlyMatch follows the first automaton that the parser printed, which decides what a profile attaches to. It must be
// one chain of single bytes.
func onlyMatch(t *testing.T, dump string) string {
	var path []byte
	states := strings.Split(dump, "\n\n")[1]
	for state := range strings.SplitSeq(states, "\n{") {
		step := regexp.MustCompile(`^\S+ perms: none\n +(?:\S+ +)?0x([0-9a-f]+) -> [^\n]+$`).FindStringSubmatch(state)
		require.NotNil(t, step, dump)
		b, err := strconv.ParseUint(step[1], 16, 8)
		require.NoError(t, err)
		path = append(path, byte(b))
	}
	return string(path)
}

// The package's scripts run on a root folder of the test's own.
func TestThePackageLoadsTheProfile(t *testing.T) {
	parser, root := testenv.NeedEnv(t, parserVariable), t.TempDir()
	file, profile := appArmorProfile(packagedBinary)
	shipped, err := os.ReadFile(debFolder + "apparmor-profile")
	require.NoError(t, err)
	require.Equal(t, profile, string(shipped))
	require.NoError(t, os.CopyFS(root+"/usr/share/sandbox-mcp", os.DirFS(debFolder)))
	installed := filepath.Join(root, "etc/apparmor.d", file)
	testenv.WriteProgram(t, root+"/aa-enabled", []byte("#!/bin/sh\n"))
	run := func(script, action, parse string) string {
		testenv.WriteProgram(t, root+"/apparmor_parser", []byte("#!/bin/sh\necho \"$*\"\n"+parse))
		cmd := exec.Command(debFolder+script, action)
		cmd.Env = []string{"DPKG_ROOT=" + root, "PATH=" + root + ":/usr/bin:/bin"}
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		return string(out)
	}

	run("postinst", "configure", "exit 1")
	assert.NoFileExists(t, installed, "an older AppArmor cannot read it")
	assert.Equal(t, "--replace "+installed+"\n", run("postinst", "configure", parser+` "$@"`))
	assert.Empty(t, run("postrm", "upgrade", ""))
	assert.FileExists(t, installed)
	assert.Equal(t, "--remove "+installed+"\n", run("postrm", "remove", ""))
	assert.NoFileExists(t, installed)
	assert.Empty(t, run("postrm", "purge", ""))
}

func TestTheProfileOfAnUploadedGuestHoldsForLaterBuilds(t *testing.T) {
	file, profile := appArmorProfile("/home/me/state/guests/0123456789abcdef")
	later, _ := appArmorProfile("/home/me/state/guests/fedcba9876543210")
	assert.Equal(t, file, later)
	assert.Contains(t, profile, `"/home/me/state/guests/*"`)
	cmd := exec.Command(testenv.NeedEnv(t, parserVariable))
	cmd.Stdin = strings.NewReader(profile)
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
}
