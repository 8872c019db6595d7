package e2e_test

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func TestASecretIsMaskedInBase64(t *testing.T) {
	w := world(t)
	w.Env = append(w.Env, "SOURCE=s3cr3t")
	w.Configure("workspace: {secrets: {TOKEN: {env: SOURCE}}}\n")
	c := w.Serve()
	c.Sh(`printf 'a%sb' "$TOKEN" > file`)
	read := c.Call("read", args{"path": "file", "encoding": "base64"})
	assert.Equal(t, base64.StdEncoding.EncodeToString([]byte("a******b")), read.Content)
	assert.Contains(t, read.Text, "holds a secret")
}

func TestFailuresNamePathsFromWhereCommandsStart(t *testing.T) {
	w := repository(t)
	w.Put("app/main", "main\n")
	w.Dir = w.Path("app")
	c := w.Serve()
	c.Sh("echo agent > ../old.txt")
	w.Put("old.txt", "user\n")
	c.Try("pull", nil).Refused(t, "conflict", "in ../old.txt:")
	c.Try("diff", args{"paths": []string{"absent"}}).Refused(t, "not_found", `"absent"`)
}

func TestAHostPortThatAsksIsReachedOnceApproved(t *testing.T) {
	w := world(t)
	host := testenv.Origin(t, http.NotFoundHandler())
	w.Configure(fmt.Sprintf("policy: {default: allow, hosts: {ask: ['%s']}}\n", host.Listener.Addr()))
	c := w.Serve()
	fetch := func() e2e.Result { return c.Exec("curl -s " + host.URL) }
	refused := fetch()
	require.Len(t, refused.Approvals, 1)
	w.Run("approve", refused.Approvals[0].ID)
	assert.Contains(t, fetch().Stdout, "404")
}

func TestWritingAnExcludedFileSaysThatItIsNotKept(t *testing.T) {
	w := world(t)
	w.Configure("workspace: {exclude: [data/]}\n")
	written := w.Serve().Call("write", args{"path": "data/new", "content": "1"})
	assert.Empty(t, written.Checkpoint)
	assert.Contains(t, written.Text, "no checkpoint holds it")
}
