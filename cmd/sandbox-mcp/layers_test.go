package main

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// layers lists the folders of internal/ from the top down, as the design page does.
var layers = []string{
	"cli", "review", "bridge", "tools", "service", "sandbox", "workspace", "store", "guest", "files", "config", "policy", "watch", "support",
}

const internal = "sandbox-mcp/internal/"

// dependencies lists the packages that pkg is built from, itself included, each with its imports.
// Paths below internal/ lose that prefix, and the standard library's packages have no entry.
func dependencies(t *testing.T, pkg string) map[string][]string {
	t.Helper()
	out, err := exec.Command("go", "list", "-deps", "-f", `{{if not .Standard}}{{.ImportPath}} {{join .Imports " "}}{{end}}`, pkg).Output()
	require.NoError(t, err)
	graph := map[string][]string{}
	for line := range strings.Lines(strings.ReplaceAll(string(out), internal, "")) {
		paths := strings.Fields(line)
		graph[paths[0]] = paths[1:]
	}
	require.NotEmpty(t, graph)
	return graph
}

// within reports whether pkg is one of folders, or lies below one.
func within(pkg string, folders ...string) bool {
	return slices.ContainsFunc(folders, func(folder string) bool { return strings.HasPrefix(pkg+"/", folder+"/") })
}

// layerOf returns -1 for a package outside internal/.
func layerOf(pkg string) int {
	return slices.IndexFunc(layers, func(folder string) bool { return within(pkg, folder) })
}

func TestEachFolderIsALayer(t *testing.T) {
	entries, err := os.ReadDir(repository + "/internal")
	require.NoError(t, err)
	var folders []string
	for _, entry := range entries {
		folders = append(folders, entry.Name())
	}
	assert.ElementsMatch(t, layers, folders)
}

func TestImportsPointDown(t *testing.T) {
	for pkg, imports := range dependencies(t, ".") {
		if layerOf(pkg) < 0 {
			continue
		}
		for _, imported := range imports {
			assert.False(t, imported == "testing" || within(imported, "sandbox-mcp/test"), "%s imports test code: %s", pkg, imported)
			if layerOf(imported) < 0 {
				continue
			}
			assert.GreaterOrEqual(t, layerOf(imported), layerOf(pkg), "%s imports %s", pkg, imported)
			if within(imported, "guest") && !within(imported, "guest/wire") {
				// A provider on this machine becomes the guest.
				assert.True(t, within(pkg, "guest", "sandbox/provider"), "%s imports %s, and not only its protocol", pkg, imported)
			}
		}
	}
}

// Every other package knows the store only by its contracts.
func TestOnlyServiceAndCLIOpenTheStore(t *testing.T) {
	contracts := []string{"store/record", "store/checkpoint", "store/audit"}
	for pkg, imports := range dependencies(t, ".") {
		for _, imported := range imports {
			if within(imported, "store") && !within(imported, contracts...) {
				assert.True(t, pkg == "service" || within(pkg, "cli", "store"), "%s imports %s", pkg, imported)
			}
		}
	}
}

// A provider depends on the contract alone, so that one can be written without reading the manager.
func TestProvidersKnowNoManager(t *testing.T) {
	for pkg := range dependencies(t, internal+"sandbox/provider/...") {
		assert.False(t, pkg == "sandbox" || within(pkg, "workspace", "store"), "a provider depends on %s", pkg)
	}
}

// The guest runs beside code that is not trusted, so it holds nothing that knows the policy, the store or a secret of the host.
func TestGuestDependsOnLittle(t *testing.T) {
	allowed := []string{
		"guest", "files", "watch", "support/atomicfile", "support/errs", "support/filename", "support/listening", "support/mask", "support/poll", "support/text",
		"golang.org/x/sys", "golang.org/x/sync", "golang.org/x/text", "github.com/hashicorp/yamux", "github.com/fxamacker/cbor", "github.com/x448/float16",
		"github.com/creack/pty", "github.com/bmatcuk/doublestar", "github.com/joho/godotenv", "github.com/klauspost/compress",
		"github.com/PlakarKorp/go-cdc-chunkers", "github.com/klauspost/cpuid", "github.com/zeebo/blake3",
	}
	for pkg := range dependencies(t, internal+"guest") {
		assert.True(t, within(pkg, allowed...), "the guest depends on %s", pkg)
	}
}
