package bench

import (
	"crypto/rand"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

const (
	edited = "src/fmt/print.go"
	edit   = "echo // >> " + edited

	gitCommit = "`git add -A && git commit`"
	gitStatus = "`git status`"
)

// A workday is a project whose sandbox has a background process, and a copy of the project in git for the peers.
type workday struct {
	*e2e.World
	b      *testing.B
	client *e2e.Client
	shadow string
}

func newWorkday(b *testing.B, w *e2e.World) workday {
	d := workday{World: w, b: b, shadow: filepath.Join(w.Root, "shadow")}
	run(b, "", "cp", "-a", w.Project, d.shadow)
	d.git("init", "-q")
	d.commit()
	w.Configure("policy: {extends: starter, capabilities: {apply: allow}}\n")
	return d
}

func (d *workday) start() {
	d.client = d.Serve()
	d.client.Call("exec", e2e.Args{"command": "sleep 3000", "background": true})
	time.Sleep(1500 * time.Millisecond) // Git reads again any file that is as new as its index.
	d.status()
	syscall.Sync()
}

func (d *workday) git(args ...string) {
	run(d.b, d.shadow, append([]string{"git", "-c", "user.name=Bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0"}, args...)...)
}

func (d *workday) commit() {
	d.git("add", "-Af")
	d.git("commit", "-qm", "edit")
}

func (d *workday) status()      { d.git("status") }
func (d *workday) command()     { d.client.Sh("true") }
func (d *workday) editSandbox() { require.NotEmpty(d.b, d.client.Exec(edit).Checkpoint) }
func (d *workday) editShadow()  { run(d.b, d.shadow, "bash", "-c", edit) }

// calls returns the rows whose cost must not grow with the project. Run them in order: the user's edits are pulled
// only while the sandbox has no work, and the diff needs some.
func (d *workday) calls() []comparison {
	return []comparison{{
		work: "A command, 1.5 s after the last", peer: "`bash -c true`", target: 3, rounds: 15,
		before: func() { time.Sleep(1500 * time.Millisecond) }, ours: d.command, theirs: func() { run(d.b, "", "bash", "-c", "true") },
	}, {
		work: "A command after the user saved a file", peer: gitStatus, target: 0.4, rounds: 15, ours: d.command, theirs: d.status,
		before: func() {
			run(d.b, d.Project, "bash", "-c", edit)
			d.editShadow()
			time.Sleep(300 * time.Millisecond)
		},
	}, {
		work: "An edit with its checkpoint", peer: gitCommit, target: 0.1, rounds: 31, ours: d.editSandbox,
		theirs: func() {
			d.editShadow()
			d.commit()
		},
	}, {
		work: "`sandbox-mcp exec -- true`, beside a live server", peer: gitStatus, target: 0.75, rounds: 21,
		ours: func() { d.Run("exec", "--", "true") }, theirs: d.status,
	}, {
		work: "`diff` of one file", peer: "`git diff`", target: 1, rounds: 21, before: d.editShadow,
		ours: func() { require.Equal(d.b, 1, d.client.Call("diff", nil).ChangedCount) }, theirs: func() { d.git("diff") },
	}}
}

func BenchmarkWorkday(b *testing.B) {
	const databaseSize = 100 << 20
	d := newWorkday(b, project(b))
	putRandom(b, d.Path("dev.db"), databaseSize)
	d.start()
	for _, row := range d.calls() {
		row.run()
	}

	before := d.diskUse()
	comparison{
		work: "A small change to the 100 MB file", peer: "`sha256sum` of it", target: 1, rounds: 10,
		ours: func() {
			require.NotEmpty(b, d.client.Exec("date +%N | dd of=dev.db bs=1 seek=$((RANDOM * 3000)) conv=notrunc").Checkpoint)
		},
		theirs: func() { run(b, d.Project, "sha256sum", "dev.db") },
	}.run()
	reportSize("Stored for ten such changes", "The file's size", d.diskUse()-before, databaseSize, 0.15)

	forks := d.forks("`fork`, some seconds after another", 0.15)
	// The pause keeps the making of the next spare out of the time of the peer.
	forks.before, forks.beforeTheirs = func() { syscall.Sync() }, func() {
		time.Sleep(6 * time.Second)
		syscall.Sync()
	}
	forks.ours()
	forks.beforeTheirs()
	forks.run()
}

func (d *workday) forks(work string, target float64) comparison {
	next := scratch(d.World, "fork")
	return comparison{
		work: work, peer: "`cp -a`", target: target, rounds: 5,
		ours:   func() { d.client.Call("sandbox", e2e.Args{"action": "fork", "name": filepath.Base(next())}) },
		theirs: func() { run(d.b, "", "cp", "-a", "--reflink=never", d.Project, next()) },
	}
}

func putRandom(b *testing.B, path string, size int64) {
	file, err := os.Create(path)
	require.NoError(b, err)
	_, err = io.CopyN(file, rand.Reader, size)
	require.NoError(b, err)
	require.NoError(b, file.Close())
}

// diskUse returns the bytes of the sandbox and its history. The size of the store's files would hide what goes to space
// that the database reuses.
func (d *workday) diskUse() int64 {
	var info struct {
		DiskBytes int64 `json:"disk_bytes"`
	}
	require.NoError(d.b, json.Unmarshal([]byte(d.Run("info", "--json")), &info))
	require.Positive(d.b, info.DiskBytes)
	return info.DiskBytes
}
