package trust

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
)

func TestTheFilesKeepWhatProgramsTrustedBefore(t *testing.T) {
	dir := t.TempDir()
	public, key, err := ed25519.GenerateKey(rand.Reader)
	require.NoError(t, err)
	var ours, variable, npm, java []byte
	for _, der := range []*[]byte{&ours, &variable, &npm, &java} {
		template := &x509.Certificate{DNSNames: []string{rand.Text() + ".of.a.company.with.a.long.name.test"}}
		*der, err = x509.CreateCertificate(rand.Reader, template, template, public, key)
		require.NoError(t, err)
	}
	inPEM := func(kind string, der []byte) []byte { return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}) }
	put := func(name string, content []byte) {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), content, 0o600))
	}
	put("node.pem", append(inPEM("CERTIFICATE", variable), inPEM("PRIVATE KEY", key)...))
	put(".npmrc", []byte("cafile = \"~/npm.pem\"\r\n"))
	put("lib/security/cacerts", encodeJKS([][]byte{java}))

	files := &Files{Root: t.TempDir()}
	request := wire.TrustRequest{Authorities: inPEM("CERTIFICATE", ours), Env: map[string]string{"HOME": dir, "JAVA_HOME": dir, "NODE_EXTRA_CA_CERTS": dir + "/node.pem"}}
	_, err = files.update(t.Context(), request)
	require.NoError(t, err)
	put("npm.pem", inPEM("CERTIFICATE", npm)) // as a set-up might
	written, err := files.update(t.Context(), request)
	require.NoError(t, err)
	assert.Subset(t, decodePEM(read(written.PEM)), [][]byte{ours, variable, npm})
	assert.Subset(t, certificatesIn(read(written.Java)), [][]byte{ours, variable, npm, java})
	assert.Zero(t, strings.Count(string(read(written.PEM)), "PRIVATE KEY"))
	files.Close()
	assert.NoFileExists(t, written.PEM)
}
