package native

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheMachinesSettingsLoseTheirCredentials(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	prefix := m.top + "/prefix"
	m.put(prefix+"/bin/tool", "")
	m.put(prefix+"/etc/npmrc", "registry=https://me:CANARY@npm.example/\n//npm.example/:_authToken=CANARY\nalways-auth=true\n")
	m.put(prefix+"/etc/gitconfig", "[http]\nextraHeader = Authorization: Bearer CANARY\n[url \"https://CANARY@git.example/\"]\n")
	m.put(".npmrc", "registry=https://npm.fury.io/CANARY0123456/me/\n")
	m.setenv("PATH=/usr/bin:/bin:" + prefix + "/bin")
	m.spec.Mounts = []string{prefix}

	box := m.start()
	assert.Contains(t, box.Sh("cat "+prefix+"/etc/npmrc"), "registry=https://npm.example/\n//npm.example/:_authToken=\nalways-auth=true")
	assert.Contains(t, box.Sh("cat "+prefix+"/etc/gitconfig"), "[http]\nextraHeader =\n[url \"https://git.example/\"]")
	assert.Contains(t, box.Sh("cat ~/.npmrc"), "https://npm.fury.io/TOKEN-REMOVED/me/")
}

func TestWithoutCredentialsKeepsTheSyntax(t *testing.T) {
	for given, want := range map[string]string{
		`export NPM_TOKEN="a b"; x=1`:  `export NPM_TOKEN=""; x=1`,
		`token = 'abc'`:                `token = ''`,
		`<password>abc</password>`:     `<password></password>`,
		`export TOKEN=$(cat ~/.token)`: `export TOKEN=$(cat ~/.token)`,
		`gpgkey=https://a.example/key`: `gpgkey=https://a.example/key`,
	} {
		assert.Equal(t, want, withoutCredentials(given))
	}
}
