package bench

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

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
	d := newWorkday(b, project(b))
	next := scratch(d.World, "state")
	forks := d.forks("A server's first `fork`", 1)
	comparison{
		work: "First copy and checkpoint", peer: forks.peer, target: 1.75, rounds: 5, theirs: forks.theirs,
		before: func() {
			if d.client != nil {
				d.client.Process.Close()
			}
			d.Flags = []string{"--state-dir", next()}
			syscall.Sync()
		},
		ours: func() {
			d.client = d.Serve()
			d.client.Call("snapshot", nil)
		},
	}.run()
	comparison{
		work: "`snapshot`, with its full scan", peer: gitCommit, target: 0.4, rounds: 21, before: d.editSandbox, beforeTheirs: d.editShadow,
		ours: func() { d.client.Call("snapshot", nil) }, theirs: d.commit,
	}.run()
	// A server that has ended makes no spare, which would also slow the peer.
	forks.beforeTheirs = func() { d.client.Process.Close() }
	forks.beforeTheirs()
	forks.before = func() {
		d.client = d.Serve()
		d.command()
		syscall.Sync()
	}
	forks.run()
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
