package guest_test

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/test/testenv"
)

func BenchmarkBareShell(b *testing.B) {
	bash := testenv.NeedProgram(b, "bash")
	for b.Loop() {
		require.NoError(b, exec.Command(bash, "-c", "true").Run())
	}
}

func BenchmarkExec(b *testing.B) {
	s := guesttest.Start(b, b.TempDir())
	for b.Loop() {
		sh(b, s, "true")
	}
}

func BenchmarkFlood(b *testing.B) {
	s := guesttest.Start(b, b.TempDir())
	b.SetBytes(200_000_000)
	for b.Loop() {
		sh(b, s, "yes | head -c 200000000")
	}
}

func BenchmarkEdit(b *testing.B) {
	s := guesttest.Start(b, b.TempDir())
	sh(b, s, "seq 1000 > file; echo left >> file")
	request := wire.EditRequest{Path: named("file"), Edits: []wire.Replacement{{Old: "left", New: "right"}}}
	for b.Loop() {
		call(b, s, wire.Edit, request)
		request.Edits[0] = wire.Replacement{Old: request.Edits[0].New, New: request.Edits[0].Old}
	}
}

func BenchmarkSearch(b *testing.B) {
	goroot, err := exec.Command("go", "env", "GOROOT").Output()
	require.NoError(b, err)
	s := guesttest.Start(b, filepath.Join(strings.TrimSpace(string(goroot)), "src"))
	for b.Loop() {
		call(b, s, wire.Search, wire.SearchRequest{Pattern: `func \w+NoSuchName`, IgnoreCase: true})
	}
}
