package e2e_test

import (
	"database/sql"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite" // to change the store behind the product's back

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/test/e2e"
)

func alterStore(t *testing.T, w *e2e.World, statement string, values ...any) {
	t.Helper()
	db, err := sql.Open("sqlite", "file:"+filepath.Join(w.State, "store", "store.db")+"?_pragma=busy_timeout(60000)")
	require.NoError(t, err)
	defer db.Close()
	result, err := db.ExecContext(t.Context(), statement, values...)
	require.NoError(t, err)
	changed, err := result.RowsAffected()
	require.NoError(t, err)
	require.NotZero(t, changed)
}

func packFiles(t *testing.T, w *e2e.World) []string {
	t.Helper()
	packs, err := filepath.Glob(filepath.Join(w.State, "store", "packs-*", "*.pack"))
	require.NoError(t, err)
	return packs
}

func TestDamageIsNamedAndNeverUsed(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func(pack string, content []byte) error{
		"flipped": func(pack string, content []byte) error {
			content[len(content)/2] ^= 1
			return os.WriteFile(pack, content, 0o600)
		},
		"cut":     func(pack string, content []byte) error { return os.Truncate(pack, int64(len(content)/2)) },
		"missing": func(pack string, _ []byte) error { return os.Remove(pack) },
	} {
		t.Run(name, func(t *testing.T) {
			w := world(t)
			w.Configure(e2e.OpenPolicy)
			w.Put("a.txt", "one\n")
			c := w.Serve()
			sound := c.Exec("echo two > a.txt").Checkpoint
			hit := c.Exec("head -c 1000000 /dev/urandom > data").Checkpoint
			c.Sh("echo small > data")
			c.Process.Close()
			pack := packFiles(t, w)[0]
			require.NoError(t, os.Chmod(pack, 0o600))
			require.NoError(t, damage(pack, []byte(w.Get(pack))))

			verified := w.Try("verify")
			assert.NotZero(t, verified.Code)
			assert.Contains(t, verified.Stdout, hit)
			assert.NotContains(t, verified.Stdout, sound)
			c = w.Serve()
			c.Try("restore", args{"checkpoint": hit}).Refused(t, "corrupt")
			c.Try("read", args{"checkpoint": hit, "path": "data", "encoding": "base64", "offset": 999_000}).Refused(t, "corrupt")
			c.Try("sandbox", args{"action": "fork", "name": "other", "checkpoint": hit}).Refused(t, "corrupt")
			assert.Equal(t, "small\n", c.Sh("cat data"))
			assert.Contains(t, w.Try("gc", "--grace", "0s").Stderr, "damaged store")
			c.Call("restore", args{"checkpoint": sound})

			w.Run("rm", "--force")
			w.Run("gc", "--grace", "0s")
			w.Run("verify")
		})
	}
}

func TestTheLastGoodCopyOutlivesApplyAndGC(t *testing.T) {
	w := world(t)
	w.Configure("lifecycle: {idle_timeout: 1ms}\n")
	sum := w.Run("exec", "--", "echo new > a.txt; head -c 1000000 /dev/urandom > data; cksum data")
	pack := packFiles(t, w)[0]
	content := []byte(w.Get(pack))
	content[len(content)/2] ^= 1
	require.NoError(t, os.Chmod(pack, 0o600))
	require.NoError(t, os.WriteFile(pack, content, 0o600))

	assert.Contains(t, w.Try("apply").Stderr, "damaged")
	assert.Len(t, w.Fingerprint("."), 1, "nothing was written")
	assert.Contains(t, w.Try("gc").Stderr, "damaged store")
	assert.Equal(t, sum, w.Run("exec", "--", "cksum data"), "the idle sandbox was not removed")
}

func TestADamagedRowIsNamed(t *testing.T) {
	w := world(t)
	c := w.Serve()
	hit := c.Exec("touch a").Checkpoint
	c.Sh("touch b")
	c.Process.Close()
	alterStore(t, w, `DELETE FROM checkpoints WHERE CAST(id AS TEXT) = ?`, hit)
	verified := w.Try("verify")
	assert.NotZero(t, verified.Code)
	assert.Contains(t, verified.Stdout, hit)
}

// longHistory makes more automatic checkpoints than pruning leaves, and returns the first of them.
func longHistory(c *e2e.Client) (first string) {
	first = c.Exec("head -c 400000 /dev/urandom > data").Checkpoint
	c.Sh("rm data")
	c.Call("snapshot", args{"label": "kept"})
	for n := range 22 {
		c.Call("write", args{"path": "a", "content": strings.Repeat("x", n+1)})
	}
	return first
}

func TestAServerPrunesByItself(t *testing.T) {
	t.Parallel()
	for _, rule := range []string{"keep_for: 1ms", "max_size: 100KiB"} {
		t.Run(rule, func(t *testing.T) {
			w := world(t)
			c := w.Serve()
			first := longHistory(c)
			c.Process.Close()
			// A short limit in the lifecycle makes the timer come sooner.
			w.Configure("lifecycle: {max_lifetime: 2s}\nstore: {" + rule + "}\n")
			c = w.Serve()
			w.Await("pruning", func() bool { return !strings.Contains(c.Call("history", args{"limit": 100}).Text, first) })
			c.Call("restore", args{"checkpoint": "kept"})
			w.Run("verify")
		})
	}
}

func TestTheCommandLinePrunesByItself(t *testing.T) {
	w := world(t)
	c := w.Serve()
	first := longHistory(c)
	c.Process.Close()
	w.Configure("store: {keep_for: 1ms}\n")
	w.Run("exec", "--", "true")
	w.Run("diff", "--from", first)

	alterStore(t, w, `UPDATE meta SET tidied = 0`)
	alterStore(t, w, `UPDATE packs SET created = 0`)
	w.Run("exec", "--", "true")
	assert.Contains(t, w.Try("diff", "--from", first).Stderr, "no checkpoint")
	assert.Empty(t, packFiles(t, w), "its room came back")
	w.Run("verify")
}

func TestLsCountsHistoryAndFiles(t *testing.T) {
	w := world(t)
	use := func() float64 {
		var listed struct {
			Sandboxes []struct {
				DiskBytes float64 `json:"disk_bytes"`
			} `json:"sandboxes"`
		}
		require.NoError(t, json.Unmarshal([]byte(w.Run("ls", "--json")), &listed))
		return listed.Sandboxes[0].DiskBytes
	}
	w.Run("exec", "--", "head -c 4000000 /dev/urandom > data")
	assert.InDelta(t, 8e6, use(), 1e6)
	w.Run("exec", "--", "mv data /tmp/outside; head -c 4000000 /dev/urandom > ~/more")
	assert.InDelta(t, 12e6, use(), 1e6)
}

// The states below are those that a kill leaves between two steps.

func TestAnyCommandRecoversAKilledApply(t *testing.T) {
	w := world(t)
	w.Put("a", "old\n")
	w.Put("b", "old\n")
	before := w.Fingerprint(".")
	w.Run("exec", "--", "echo new | tee a b")
	w.Run("apply")
	reopenApply(t, w, func(entry args) { entry["checkpoint"] = "never-recorded" })
	w.Put("b", "old\n")
	w.Put(".sandbox-mcp-tmp-edit-X/1", "new\n")
	w.Run("ls")
	assert.Equal(t, before, w.Fingerprint("."))
}

func TestRemovingASandboxKeepsItsFinishedApply(t *testing.T) {
	w := world(t)
	w.Configure(e2e.OpenPolicy)
	c := w.Serve()
	c.Sh("echo new > a")
	c.Call("apply", nil)
	reopenApply(t, w, func(args) {})
	c.Call("sandbox", args{"action": "destroy"})
	assert.Equal(t, "new\n", c.Sh("cat a"))
	assert.Equal(t, "new\n", w.Get("a"))
}

func TestAKilledRemovalLeavesNoFalseSandbox(t *testing.T) {
	w := world(t)
	c := w.Serve()
	fork := c.Call("sandbox", args{"action": "fork", "name": "other"})
	c.Call("sandbox", args{"action": "stop", "sandbox": "other"})
	folders := filepath.Join(w.State, "native")
	require.NoError(t, os.Rename(filepath.Join(folders, fork.Key), filepath.Join(folders, ".trash-X")))
	alterStore(t, w, `DELETE FROM checkpoints WHERE CAST(thread AS TEXT) LIKE '%/other'`)
	alterStore(t, w, `DELETE FROM threads WHERE CAST(thread AS TEXT) LIKE '%/other'`)
	c.Try("exec", args{"sandbox": "other", "command": "true"}).Refused(t, "not_found")
	assert.NoDirExists(t, filepath.Join(folders, ".trash-X"))
	c.Call("sandbox", args{"action": "fork", "name": "other"})
}

// reopenApply makes the journal say that the project's one apply never ended.
func reopenApply(t *testing.T, w *e2e.World, change func(args)) {
	t.Helper()
	opened, err := store.Open(t.Context(), store.Options{Dir: w.State})
	require.NoError(t, err)
	defer opened.Close()
	id := tree.Sum([]byte(w.Project)).String()[:32]
	log, last := record.NewTable[args](opened.Records(), "applied"), id+"/000000000001"
	entry, err := log.Get(t.Context(), "", last)
	require.NoError(t, err)
	require.NotNil(t, entry)
	require.NoError(t, log.Delete(t.Context(), "", last))
	change(*entry)
	require.NoError(t, record.NewTable[args](opened.Records(), "apply").Put(t.Context(), "", id, *entry))
}
