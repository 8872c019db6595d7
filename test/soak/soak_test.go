//go:build linux

package soak

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/test/testenv"
)

func options(t *testing.T) Options {
	t.Helper()
	testenv.Slow(t)
	testenv.NeedNamespaces(t)
	// The user's own configuration would reach a server that runs in this process.
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	// The trials start the binary hundreds of times, one call at a time, so they do without the race detector.
	return Options{Binary: testenv.Binary(t), Env: testenv.ReportingEnv(t), Dir: t.TempDir(), Seed: 1, Log: t.Output()}
}

func TestCrash(t *testing.T) {
	report, err := Crash(t.Context(), options(t), 16)
	t.Log(report)
	require.NoError(t, err)
}

func TestCommits(t *testing.T) {
	report, err := Commits(t.Context(), options(t), 6)
	t.Log(report)
	require.NoError(t, err)
}

func TestCrashOnDocker(t *testing.T) {
	testenv.NeedRoot(t)
	options := options(t)
	options.Docker, options.Image = testenv.NeedEnv(t, "DOCKER_HOST"), "localhost/busybox:test"
	report, err := Crash(t.Context(), options, 6)
	t.Log(report)
	require.NoError(t, err)
}

func TestPower(t *testing.T) {
	testenv.NeedRoot(t)
	testenv.NeedProgram(t, "mkfs.ext4")
	report, err := Power(t.Context(), options(t), 8)
	t.Log(report)
	require.NoError(t, err)
	require.True(t, slices.ContainsFunc(report.Tallies, func(tally *Tally) bool { return tally.Midway > 0 }), "no cut damaged the workspace")
}

func TestLoad(t *testing.T) {
	report, err := Load(t.Context(), options(t), LoadOptions{Clients: 12, Sandboxes: 3, RoundCalls: 4})
	t.Log(report)
	require.NoError(t, err)
}

func TestTeam(t *testing.T) {
	testenv.NeedRoot(t)
	// The trial starts servers of its own. These two show that their programs are installed.
	testenv.NeedEnv(t, "TEST_DATABASE")
	testenv.NeedEnv(t, "TEST_BLOBS")
	report, err := Team(t.Context(), options(t), TeamOptions{
		Tenants: 7, Greed: true, AtOnce: 3, FileSize: 1 << 20, Outages: 3, Resources: config.Resources{Memory: 128 * config.MiB, PIDs: 100},
	})
	t.Log(report)
	require.NoError(t, err)
	require.Positive(t, report.Checkpoints)
}

func TestAFolderBetweenTwoStatesIsCaught(t *testing.T) {
	folder := t.TempDir()
	before, err := shell(t.Context(), folder, "echo 1 > a; echo 1 > b")
	require.NoError(t, err)
	after, err := shell(t.Context(), folder, "echo 2 > a; echo 2 > b")
	require.NoError(t, err)
	require.NoError(t, expect(folder, before, after))
	for _, script := range []string{"echo 1 > a", "echo 2 > a; chmod +x a", "chmod -x a; mkdir .staging"} {
		_, err = shell(t.Context(), folder, script)
		require.NoError(t, err)
		require.Error(t, expect(folder, before, after), script)
	}
}

func TestARepositoryBetweenTwoStatesIsCaught(t *testing.T) {
	const commit = "git -c user.name=A -c user.email=a@example.com commit -q --allow-empty -m "
	for _, script := range []string{
		"git rm -q --cached a", commit + "Second", "git branch side", "touch .git/index.lock", "touch .git/objects/tmp_x", "touch .git/objects/pack/pack-1.pack",
	} {
		folder := t.TempDir()
		before, err := shell(t.Context(), folder, "git init -q; echo 1 > a; git add a; "+commit+"First")
		require.NoError(t, err)
		require.NoError(t, expect(folder, before))
		_, err = shell(t.Context(), folder, script)
		require.NoError(t, err)
		require.Error(t, expect(folder, before), script)
	}
}

func TestGrowthIsCaught(t *testing.T) {
	report := LoadReport{Samples: make([]Sample, rounds)}
	require.NoError(t, report.growth(true))
	report.Samples[rounds-1].Goroutines = 100
	require.ErrorContains(t, report.growth(true), "goroutines")
}
