package team

import (
	"database/sql"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/store/storetest"
	"sandbox-mcp/test/e2e"
)

func TestTwoReplicasRaceOnOneSandbox(t *testing.T) {
	onEachStore(t, func(t *testing.T, d *deployment) {
		const writers, rounds = 4, 4
		ann, replicas := d.token("ann"), []*replica{d.replica(Options{}), d.replica(Options{})}
		var group sync.WaitGroup
		var promised sync.Map
		for w := range writers {
			c := replicas[w%2].as(ann)
			group.Go(func() {
				for round := range rounds {
					name := fmt.Sprint("file", w, round)
					result := c.Try("write", e2e.Args{"path": name, "content": name})
					assert.False(t, result.Failed, result.Text)
					promised.Store(name, result.Checkpoint)
				}
			})
		}
		group.Wait()
		c := connect(ann, e2e.ClientOptions{}, replicas...)
		require.Len(t, c.Call("sandbox", e2e.Args{"action": "list"}).Sandboxes, 1)
		require.Equal(t, writers*rounds, c.Call("diff", e2e.Args{}).ChangedCount)
		for name, checkpoint := range promised.Range {
			require.NotEmpty(t, checkpoint, name)
			require.Equal(t, name, c.Call("read", e2e.Args{"path": name, "checkpoint": checkpoint}).Content)
		}
		history := c.Call("history", e2e.Args{"limit": 100}).Checkpoints
		for i, parent := range history[1:] {
			require.Equal(t, parent.ID, history[i].Parent, "one chain")
		}
		d.Run("verify")
	})
}

func relayed(t *testing.T) (d *deployment, database, bucket *storetest.Relay) {
	d = shared(t)
	database, bucket = storetest.RelayDatabase(t, &d.database), storetest.RelayBucket(t, &d.blobs)
	d.configure("")
	return d, database, bucket
}

// large makes a file that goes to the bucket, not the database.
const large = "head -c 2000000 /dev/urandom > large"

// blockPackIndexing keeps a checkpoint in the embedded store from ever committing, with a trigger that does not end.
func blockPackIndexing(t *testing.T, d *deployment) (unblock func()) {
	run := func(statement string) {
		db, err := sql.Open("sqlite", "file:"+filepath.Join(d.State, "store", "store.db")+"?_pragma=busy_timeout(60000)")
		require.NoError(t, err)
		defer db.Close()
		_, err = db.ExecContext(t.Context(), statement)
		require.NoError(t, err)
	}
	run(`CREATE TRIGGER block BEFORE INSERT ON packs WHEN NEW.size > 1000000 BEGIN
		SELECT count(*) FROM (WITH RECURSIVE endless(n) AS (SELECT 1 UNION ALL SELECT n FROM endless) SELECT n FROM endless);
	END`)
	return func() { run(`DROP TRIGGER block`) }
}

func TestAReplicaIsKilledInACheckpoint(t *testing.T) {
	t.Parallel()
	for name, command := range map[string]string{"upload": large, "commit": "head -c 200000 /dev/urandom > large", "embedded": large} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var d *deployment
			var link *storetest.Relay
			switch name {
			case "upload":
				d, _, link = relayed(t)
			case "commit":
				d, link, _ = relayed(t)
			default:
				d = embedded(t)
			}
			ann, killed, survivor := d.token("ann"), d.process(), d.replica(Options{})
			c := killed.as(ann)
			before := c.Call("write", e2e.Args{"path": "small", "content": "kept"}).Checkpoint
			kill := func() { _ = killed.cmd.Process.Kill() }
			call := func() { _, _ = c.MCP.CallTool(t.Context(), e2e.Request("exec", e2e.Args{"command": command})) }
			if link != nil {
				link.TripAfter(100_000, kill)
				call()
				require.Error(t, killed.cmd.Wait())
			} else {
				unblock := blockPackIndexing(t, d)
				var calling sync.WaitGroup
				calling.Go(call)
				d.Await("a pack is written", func() bool {
					packs, _ := filepath.Glob(filepath.Join(d.State, "store", "packs-*", "*"))
					return len(packs) > 0
				})
				kill()
				calling.Wait()
				require.Error(t, killed.cmd.Wait())
				unblock()
			}

			c = survivor.as(ann)
			require.Equal(t, before, c.Call("history", e2e.Args{}).Checkpoints[0].ID)
			sum := c.Sh("cksum large small")
			c.Call("snapshot", e2e.Args{"label": "after"})
			c.Call("restore", e2e.Args{"checkpoint": before})
			require.Equal(t, "small\n", c.Sh("ls"))
			c.Call("restore", e2e.Args{"checkpoint": "after"})
			require.Equal(t, sum, c.Sh("cksum large small"))
			d.Run("verify")
		})
	}
}

func TestAReplicaOnAnotherMachineRebuildsFromTheStore(t *testing.T) {
	t.Parallel()
	d := shared(t)
	d.configure("workspace: {source: {empty: true}}")
	ann, first := d.token("ann"), d.process()
	sum := first.as(ann).Sh(large + "; cksum large")
	require.NoError(t, first.cmd.Process.Kill())
	second := d.process("--state-dir", d.Path("../other-state"), "--project", t.TempDir())
	require.Equal(t, sum, second.as(ann).Sh("cksum large"))
}

func TestTheDatabaseGoesAwayAndReturns(t *testing.T) {
	t.Parallel()
	d, database, _ := relayed(t)
	ann, r := d.token("ann"), d.replica(Options{})
	c := connect(ann, e2e.ClientOptions{Revision: e2e.Legacy}, r)
	c.Call("write", e2e.Args{"path": "a", "content": "kept"})

	database.SetDown(true)
	late := d.replica(Options{})
	for _, r := range []*replica{r, late} {
		refused := r.list(ann)
		require.Equal(t, http.StatusServiceUnavailable, refused.status)
		require.Contains(t, refused.body, `"code":"unavailable"`)
		require.NotContains(t, refused.body, "127.0.0.1")
		require.Equal(t, http.StatusServiceUnavailable, r.get(r.at(readyPath)).status)
		require.Equal(t, http.StatusOK, r.get(r.at(healthPath)).status)
	}

	database.SetDown(false)
	for _, r := range []*replica{r, late} {
		d.Await("it is ready", func() bool { return r.get(r.at(readyPath)).status == http.StatusOK })
	}
	require.NotEmpty(t, c.Exec("cat a > b").Checkpoint)
	require.Equal(t, "kept", late.as(ann).Sh("cat b"))
	d.Run("verify")
}

func TestTheBucketGoesAwayAndReturns(t *testing.T) {
	t.Parallel()
	d, _, bucket := relayed(t)
	r := d.replica(Options{})
	c := r.as(d.token("ann"))
	c.Sh("true")

	bucket.SetDown(true)
	unsaved := c.Exec(large + "; cksum large")
	require.Empty(t, unsaved.Checkpoint)
	require.Contains(t, unsaved.Text, "unavailable")
	c.Try("snapshot", e2e.Args{}).Refused(t, "unavailable")
	require.Equal(t, http.StatusServiceUnavailable, r.get(r.at(readyPath)).status)

	bucket.SetDown(false)
	saved := c.Call("snapshot", e2e.Args{}).Checkpoint
	c.Sh("rm large")
	c.Call("restore", e2e.Args{"checkpoint": saved})
	require.Equal(t, unsaved.Stdout, c.Sh("cksum large"))
	d.Run("verify")
}

func TestADrainFinishesItsCallsAndHarmsNobody(t *testing.T) {
	onEachStore(t, func(t *testing.T, d *deployment) {
		d.configure("lifecycle: {destroy_on_complete: true, on_abort: destroy, reuse: none}")
		ann, bob, leaving, staying := d.token("ann"), d.token("bob"), d.process(), d.replica(Options{})
		there, here := leaving.as(ann), staying.as(ann)
		leaving.as(bob).Sh("echo only used there > his")
		sleep := e2e.UniqueSleep()
		there.Call("exec", e2e.Args{"command": sleep, "background": true})
		stream := leaving.open(http.MethodGet, leaving.url, "", leaving.initialize(ann)...)
		defer stream.Body.Close()
		inFlight := make(chan e2e.Result)
		go func() { inFlight <- there.Exec("touch began; until [ -e go ]; do sleep 0.02; done; echo finished") }()
		d.Await("the call is at work", func() bool { return strings.Contains(here.Sh("ls"), "began") })

		require.NoError(t, leaving.cmd.Process.Signal(syscall.SIGTERM))
		_, err := io.ReadAll(stream.Body)
		require.NoError(t, err)
		here.Sh("touch go")
		require.Equal(t, "finished\n", (<-inFlight).Stdout)
		require.NoError(t, leaving.cmd.Wait())
		require.True(t, e2e.Running(sleep))
		require.Equal(t, "began\ngo\n", here.Sh("ls"))
		require.Equal(t, "only used there\n", staying.as(bob).Sh("cat his"))
	})
}

func TestADrainFailsReadinessFirstAndHasAnEnd(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	ann, r := d.token("ann"), d.process("--drain-delay", "1h")
	require.NoError(t, r.cmd.Process.Signal(syscall.SIGTERM))
	d.Await("readiness fails", func() bool { return r.get(r.at(readyPath)).body == "draining\n" })
	require.Equal(t, http.StatusOK, r.list(ann).status)
	require.Contains(t, r.get(r.at(metricsPath)).body, "sandbox_mcp_ready 0")
	require.NoError(t, r.cmd.Process.Kill())

	hasty, sleep := d.replica(Options{}), e2e.UniqueSleep()
	c, ended := hasty.as(ann), make(chan struct{})
	go func() {
		defer close(ended)
		_, _ = c.MCP.CallTool(t.Context(), e2e.Request("exec", e2e.Args{"command": sleep}))
	}()
	d.Await("the command runs", func() bool { return e2e.Running(sleep) })
	hasty.drain()
	require.NoError(t, <-hasty.done)
	<-ended
	d.Await("the command ends", func() bool { return !e2e.Running(sleep) })
}
