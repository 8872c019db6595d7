package egress

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/test/testenv"
)

func presetPlaces(t *testing.T) config.Places {
	home, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	places := config.Places{Home: home, Project: home + "/project", StateDir: home + "/state", UserFile: home + "/config.yaml"}
	writeFile(t, places.UserFile, "policy: {presets: [registries]}")
	writeFile(t, places.Project+"/.npmrc", "registry=https://project.test/")
	t.Setenv("CARGO_HOME", home+"/cargo")
	return places
}

func TestRealPackageManagersReportTheirRegistries(t *testing.T) {
	testenv.Slow(t)
	places := presetPlaces(t)
	home := places.Home
	t.Chdir(places.Project)
	writeFile(t, home+"/npmrc", "registry=https://me:secret@npm.test/\n@team:registry=http://team.test:4873/")
	writeFile(t, home+"/pip.conf", "[global]\nindex-url = https://me:secret@pip.test/simple\nextra-index-url =\n  https://a.pip.test/\n  https://b.pip.test/")
	writeFile(t, home+"/cargo/config.toml", "[source.crates-io]\nreplace-with = 'm'\n[source.m]\nregistry = 'sparse+https://cargo.test/'")
	writeFile(t, home+"/cargo/registry/index/used.cargo.test-0123/config.json", `{"dl": "https://dl.cargo.test/{crate}"}`)
	writeFile(t, home+"/.m2/settings.xml", "<settings><mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>https://maven.test/m2</url></mirror></mirrors></settings>")
	for _, name := range []string{"npm_config_registry", "NPM_CONFIG_REGISTRY", "NPM_CONFIG_USERCONFIG", "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"} {
		t.Setenv(name, "")
		require.NoError(t, os.Unsetenv(name))
	}
	t.Setenv("npm_config_userconfig", home+"/npmrc")
	t.Setenv("PIP_CONFIG_FILE", home+"/pip.conf")
	t.Setenv("GOPROXY", "https://me:secret@go.test|second.go.test,direct")
	t.Setenv("GOSUMDB", "sum.test+key https://me:secret@sum.go.test")
	t.Setenv("MAVEN_OPTS", "-XX:TieredStopAtLevel=1 -Duser.home="+home)

	found := reportedRegistries(t.Context(), places)
	assert.NotContains(t, found.Hosts, "project.test:443")
	for _, value := range found.Env {
		assert.NotContains(t, value, "secret")
	}
	assert.Equal(t, "https://go.test|https://second.go.test,direct", found.Env["GOPROXY"])
	for program, hosts := range map[string][]string{
		"npm":   {"npm.test:443", "team.test:4873"},
		"pip3":  {"pip.test:443", "a.pip.test:443", "b.pip.test:443"},
		"go":    {"go.test:443", "second.go.test:443", "sum.go.test:443"},
		"cargo": {"cargo.test:443", "used.cargo.test:443", "dl.cargo.test:443"},
		"mvn":   {"maven.test:443"},
	} {
		t.Run(program, func(t *testing.T) {
			testenv.NeedProgram(t, program)
			assert.Subset(t, found.Hosts, hosts)
		})
	}
}

func TestPresetIsAskedOnceAndNeverOfTheProject(t *testing.T) {
	places := presetPlaces(t)
	log := places.Home + "/asked"
	writeFile(t, places.Project+"/bin/npm", "#!/bin/sh\necho project >> "+log)
	writeFile(t, places.Home+"/bin/npm", "#!/bin/sh\necho user >> "+log+"\necho 'registry = \"https://mirror.test/\"'")
	t.Setenv("PATH", places.Project+"/bin:"+places.Home+"/bin")
	w := newWorld(t)
	w.names["mirror.test"] = []string{"10.0.0.5", "169.254.1.1"}
	judge := func() (*policy.Policy, map[string]string) {
		loaded, err := config.Load(places)
		require.NoError(t, err)
		registries := &Registries{Resolver: w}
		rules, err := registries.Policy(t.Context(), loaded)
		require.NoError(t, err)
		env, err := registries.Env(t.Context(), loaded)
		require.NoError(t, err)
		return rules, env
	}
	asked := func() string {
		raw, err := os.ReadFile(log)
		require.NoError(t, err)
		return string(raw)
	}
	for range 2 {
		rules, env := judge()
		assert.Equal(t, map[string]string{"npm_config_registry": "https://mirror.test/"}, env)
		for host, want := range map[string]policy.Decision{"mirror.test": policy.Allow, "10.0.0.5": policy.Allow, "169.254.1.1": policy.Deny, "other.test": policy.Ask} {
			assert.Equal(t, want, rules.Host(host, 443).Decision, host)
		}
	}
	assert.Equal(t, "user\n", asked())
	writeFile(t, places.Home+"/.npmrc", "")
	judge()
	assert.Equal(t, "user\nuser\n", asked())

	writeFile(t, places.UserFile, "")
	rules, env := judge()
	assert.Equal(t, policy.Ask, rules.Host("mirror.test", 443).Decision)
	assert.Empty(t, env)
}
