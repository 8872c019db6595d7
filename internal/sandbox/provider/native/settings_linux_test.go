package native

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestViewSettings(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	m.put(".npmrc", "registry=https://me:CANARY@npm.example/\n//npm.example/:_authToken=CANARY\n_auth=CANARY\n@org:registry = https://org.example/?key=CANARY\n")
	m.put(".config/go/env", "GOPROXY=https://CANARY@go.example,direct\nGOAUTH=CANARY\n")
	m.put(".config/pip/pip.conf", "[global]\nindex_url = https://me:CAN@CANARY@pip.example/simple\nextra-index-url =\n  https://a.example\n  https://b.example/?token=CANARY\nproxy = CANARY\n[other]\nindex-url = CANARY\n")
	m.put(".config/uv/uv.toml", "publish-token = 'CANARY'\n[[index]]\nurl = 'https://me:CANARY@uv.example'\ndefault = true\n")
	m.put(".config/mise/config.toml", "[tools]\nnode = '22'\npython = ['3.13', {prefix = '3.12', install_env = {KEY = 'CANARY'}}]\n[env]\nKEY = 'CANARY'\n")
	m.put(".cargo/config.toml", `registry.token = "CANARY"
registries.mine = { index = "sparse+https://CANARY@cargo.example/", token = "CANARY" }
[source.crates-io]
replace-with = "mine"
[env]
KEY = "CANARY"
`)
	m.put(".m2/settings.xml", `<settings xmlns="urn:example"><localRepository>${user.home}/jars</localRepository>
<servers><server><password>CANARY</password></server></servers>
<mirrors><mirror><id>mine</id><url>https://me:CANARY@maven.example/</url><mirrorOf>*</mirrorOf></mirror></mirrors>
<profiles><profile><id>p</id><properties><key>CANARY</key></properties></profile></profiles></settings>`)
	m.put("jars/a.jar", "jar")
	m.setenv("NPM_CONFIG_CAFILE=" + m.put("certificates/ours.pem", "public"))
	m.setenv("GOPRIVATE=private.example", "NPM_CONFIG_FUND=false", "NPM_CONFIG__AUTH=CANARY", "PIP_TRUSTED_HOST=pip.example")

	box := m.start()
	m.assertNoCanary(box)
	assert.Equal(t, "public", box.Sh("cat ~/certificates/ours.pem"))
	for path, want := range map[string]string{
		".npmrc":                   "@org:registry=https://org.example/\ncafile=" + m.home + "/certificates/ours.pem\nfund=false\nregistry=https://npm.example/\n",
		".config/go/env":           "GOPRIVATE=private.example\nGOPROXY=https://go.example,direct\n",
		".config/pip/pip.conf":     "[global]\nextra-index-url=https://a.example https://b.example/\nindex-url=https://pip.example/simple\ntrusted-host=pip.example\n",
		".config/uv/uv.toml":       "url = 'https://uv.example'",
		".config/mise/config.toml": "[[tools.node]]\nversion = '22'\n\n[[tools.python]]\nversion = '3.13'\n\n[[tools.python]]\nprefix = '3.12'\n",
		".cargo/config.toml":       "index = 'sparse+https://cargo.example/'",
		".m2/settings.xml":         "<url>https://maven.example/</url>",
		"jars/a.jar":               "jar",
	} {
		assert.Contains(t, box.Sh("cat ~/"+path+" && test -w ~/"+path), want)
	}
}
