package main

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// layers lists the packages of internal/ from the top down, as docs/architecture.md does. A subpackage
// that is not listed belongs to its parent.
var layers = []string{
	"cli",
	"team bridge ui install doctor",
	"tools",
	"service",
	"gate egress harness store preview strategy/builtin sandbox/native sandbox/local sandbox/docker sandbox/kube",
	"sandbox/onhost sandbox/guestbin",
	"sandbox",
	"workspace guest",
	"wire gitrepo strategy",
	"envfile",
	"folder",
	"checkpoint merge config audit ignore mcpclient",
	"tree policy watch record text atomicfile bearer origin hostcmd fileid",
	"errs",
}

const internal = "sandbox-mcp/internal/"

// place returns the listed package that path belongs to, and its layer, which is -1 if there is none.
func place(path string) (owner string, layer int) {
	for owner = strings.TrimPrefix(path, internal); ; owner = owner[:strings.LastIndex(owner, "/")] {
		layer = slices.IndexFunc(layers, func(names string) bool { return slices.Contains(strings.Fields(names), owner) })
		if layer >= 0 || !strings.Contains(owner, "/") {
			return owner, layer
		}
	}
}

func TestImportsPointDown(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", "-f", `{{.ImportPath}} {{join .Imports " "}}`, ".").Output()
	require.NoError(t, err)
	checked := 0
	for line := range strings.Lines(string(out)) {
		paths := strings.Fields(line)
		if !strings.HasPrefix(paths[0], internal) {
			continue
		}
		owner, layer := place(paths[0])
		require.GreaterOrEqual(t, layer, 0, "%s is in no layer", paths[0])
		for _, path := range paths[1:] {
			if other, below := place(path); strings.HasPrefix(path, internal) && other != owner {
				checked++
				assert.Greater(t, below, layer, "%s imports %s", paths[0], path)
				// A provider on this machine becomes the guest. All else knows only the protocol.
				assert.True(t, other != "guest" || strings.HasPrefix(owner, "sandbox/"), "%s imports the guest", paths[0])
			}
			assert.NotEqual(t, "testing", path, "%s is in the product", paths[0])
		}
	}
	assert.Positive(t, checked)
}
