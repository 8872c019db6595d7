package bench

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

const edit = "echo // >> src/fmt/print.go"

func BenchmarkNewSandbox(b *testing.B) {
	bwrap := testenv.NeedProgram(b, "bwrap")
	w := e2e.New(b)
	w.Put("a.txt", "text\n")
	c, next := w.Serve(), scratch(w, "box")
	comparison{
		work: "A new sandbox of a small project, to its first command", peer: "bubblewrap", target: 4, rounds: 31,
		ours: func() {
			name := filepath.Base(next())
			c.Call("sandbox", e2e.Args{"action": "create", "name": name})
			c.Call("exec", e2e.Args{"command": "true", "sandbox": name})
		},
		theirs: func() {
			run(b, "", bwrap, "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--unshare-all", "bash", "-c", "true")
		},
	}.run()
}

func BenchmarkCopies(b *testing.B) {
	w := goTree(b)
	next := scratch(w, "copy")
	copyTree := func() { run(b, "", "cp", "-a", "--reflink=never", w.Project, next()) }
	var c *e2e.Client
	comparison{
		work: "First copy and checkpoint", peer: "`cp -a`", target: 1.75, rounds: 5, theirs: copyTree,
		before: func() {
			if c != nil {
				c.Process.Close()
			}
			w.Flags = []string{"--state-dir", next()}
			syscall.Sync()
		},
		ours: func() {
			c = w.Serve()
			c.Call("snapshot", nil)
		},
	}.run()
	comparison{
		work: "`fork`", peer: "`cp -a`", target: 1, rounds: 5, theirs: copyTree, before: func() { syscall.Sync() },
		ours: func() { c.Call("sandbox", e2e.Args{"action": "fork", "name": filepath.Base(next())}) },
	}.run()
}

func BenchmarkCalls(b *testing.B) {
	w := goTree(b)
	shadow := filepath.Join(w.Root, "shadow")
	run(b, "", "cp", "-a", w.Project, shadow)
	git := func(args ...string) {
		run(b, shadow, append([]string{"git", "-c", "user.name=Bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0"}, args...)...)
	}
	commit := func() {
		git("add", "-Af")
		git("commit", "-qm", "edit")
	}
	c := w.Serve()
	c.Sh("true")
	git("init", "-q")
	commit()
	time.Sleep(1500 * time.Millisecond) // Git reads again any file that is as new as its index.
	git("status")
	syscall.Sync()
	editOurs := func() { require.NotEmpty(b, c.Exec(edit).Checkpoint) }
	editTheirs := func() { run(b, shadow, "bash", "-c", edit) }
	editBoth := func() {
		editOurs()
		editTheirs()
	}

	comparison{
		work: "A command that changes nothing", peer: "`bash -c true`", target: 3, rounds: 300,
		ours: func() { c.Sh("true") }, theirs: func() { run(b, "", "bash", "-c", "true") },
	}.run()
	comparison{
		work: "A one-file edit with its checkpoint", peer: "`git add -A && git commit`", target: 0.1, rounds: 31,
		ours: editOurs, theirs: func() {
			editTheirs()
			commit()
		},
	}.run()
	comparison{
		work: "`snapshot`, with its full scan", peer: "`git add -A && git commit`", target: 0.4, rounds: 21, before: editBoth,
		ours: func() { c.Call("snapshot", nil) }, theirs: commit,
	}.run()
	good := c.Call("snapshot", nil).Checkpoint
	comparison{
		work: "`restore` of one edit", peer: "`git reset --hard && git clean`", target: 0.5, rounds: 21, before: editBoth,
		ours: func() { require.Equal(b, 1, c.Call("restore", e2e.Args{"checkpoint": good}).ChangedCount) },
		theirs: func() {
			git("reset", "-q", "--hard")
			git("clean", "-fdxq")
		},
	}.run()
}

func BenchmarkBuild(b *testing.B) {
	w := e2e.New(b)
	w.Put("go.mod", "module demo\n\ngo 1.22\n")
	w.Put("main.go", "package main\n\nimport \"os\"\n\nfunc main() { os.Exit(0) }\n")
	const build = `export GOCACHE=$(mktemp -d) CGO_ENABLED=0; go build -o "$GOCACHE/out" . && rm -r "$GOCACHE"`
	c := w.Serve()
	c.Sh("true")
	comparison{
		work: "A `go build` with a cold cache", peer: "the same outside", target: 1.05, rounds: 7,
		ours: func() { c.Sh(build) }, theirs: func() { run(b, w.Project, "bash", "-c", build) },
	}.run()
}

func BenchmarkDocker(b *testing.B) {
	const image = "localhost/busybox:test"
	if os.Getenv("DOCKER_HOST") == "" {
		b.Skip(`this needs the test engine: eval "$(.ci/dockerd.sh up)"`)
	}
	w := e2e.New(b)
	w.Configure("{provider: docker, image: '" + image + "'}")
	c := w.Serve()
	c.Sh("true")
	peer := output(b, "docker", "run", "-d", "--pull", "never", "--network", "none", image, "sleep", "600")
	defer run(b, "", "docker", "rm", "-f", peer)
	comparison{
		work: "A command in Docker", peer: "`docker exec`", target: 0.1, rounds: 51,
		ours: func() { c.Sh("true") }, theirs: func() { run(b, "", "docker", "exec", peer, "sh", "-c", "true") },
	}.run()
}
