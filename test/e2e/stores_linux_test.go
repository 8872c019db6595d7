package e2e_test

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider/hosted/hostedtest"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/sshtest"
)

// checkStoresKeepApart has a new store and a copy use the engine of w's store, with the same source and sandbox name.
func checkStoresKeepApart(t *testing.T, w *e2e.World, provider string) {
	w.Configure(e2e.OpenPolicy + provider + "\nworkspace: {source: {empty: true}}\nlifecycle: {policy: persistent}")
	withState := func(name string) *e2e.World {
		other := *w
		other.State = filepath.Join(w.Root, name)
		other.Flags = append(slices.Clone(w.Flags), "--state-dir", other.State)
		return &other
	}
	w.Run("exec", "echo first | tee work >/tmp/outside")

	second, copied := withState("second"), withState("copied")
	assert.NotZero(t, second.Try("rm", "--force").Code)
	assert.Contains(t, second.Try("exec", "true").Stderr, "Another store has")
	assert.Empty(t, second.Run("exec", "ls"))
	require.NoError(t, os.CopyFS(filepath.Join(copied.State, "store"), os.DirFS(filepath.Join(w.State, "store"))))
	assert.Equal(t, "first\n", copied.Run("exec", "cat work; test ! -e /tmp/outside && echo copied >work"))
	for _, other := range []*e2e.World{second, copied} {
		other.Run("rm", "--force")
		other.Run("gc", "--grace", "0s")
	}
	assert.Equal(t, "first\nfirst\n", w.Run("exec", "cat work /tmp/outside"))
	w.Run("rm", "--force")
}

func TestStoresShareAMachineOverSSH(t *testing.T) {
	testenv.Slow(t)
	w := world(t)
	w.Env = append(w.Env, "PATH="+sshtest.Start(t, sshtest.Options{}).Path())
	checkStoresKeepApart(t, w, "provider: ssh\nssh: {host: "+sshtest.Host+"}")
}

func TestStoresShareAHostedAccount(t *testing.T) {
	testenv.Slow(t)
	testenv.NeedRoot(t)
	w := world(t)
	server, err := hostedtest.Start(hostedtest.Options{Provider: "vercel", Guest: testenv.Binary(t)})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, server.Close()) })
	certificate, err := server.WriteCertificate()
	require.NoError(t, err)
	w.Env = append(w.Env, "SSL_CERT_FILE="+certificate)
	for name, value := range server.Variables() {
		w.Env = append(w.Env, name+"="+value)
	}
	checkStoresKeepApart(t, w, "provider: vercel")
	assert.Empty(t, server.Machines())
}
