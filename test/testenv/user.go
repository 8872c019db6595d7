package testenv

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
)

const nobody = 65534

// AsOrdinaryUser runs the tests that match a pattern once more, as the user nobody, if this is root.
// The pattern must not match the caller. The tests get a home of their own, and the variables in environ.
func AsOrdinaryUser(t *testing.T, pattern string, environ ...string) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("the other tests already run as an ordinary user")
	}
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	// The folders of t.TempDir and of the test program are closed to other users.
	home, err := os.MkdirTemp("", "nobody")
	must(err)
	t.Cleanup(func() { must(os.RemoveAll(home)) })
	must(os.Chown(home, nobody, nobody))
	self, err := os.Executable()
	must(err)
	program, err := os.ReadFile(self)
	must(err)
	path := filepath.Join(home, filepath.Base(self))
	WriteProgram(t, path, program)

	cmd := exec.CommandContext(t.Context(), path, "-test.v", "-test.parallel=8", "-test.run="+pattern)
	cmd.Dir = home
	cmd.Env = append([]string{"HOME=" + home, "TMPDIR=" + home, "PATH=" + os.Getenv("PATH"), "CI=" + os.Getenv("CI"), "GORACE=" + os.Getenv("GORACE")}, environ...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("as nobody: %v\n%s", err, output)
	}
	t.Logf("as nobody:\n%s", output)
}
