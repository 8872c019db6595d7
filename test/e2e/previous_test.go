package e2e_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

var previous = args{"checkpoint": "previous"}

func TestPreviousWalksBackOverTestCaches(t *testing.T) {
	c := repository(t).Serve()
	for _, version := range []string{"1", "2", "3"} {
		c.Sh("echo " + version + " > v")
		c.Sh("mkdir -p lib/__pycache__ node_modules/.vite; cp v lib/__pycache__/v.pyc; cp v node_modules/.vite/results; git status")
	}
	c.Call("restore", previous)
	assert.Equal(t, "2\n", c.Sh("cat v"))

	c.Sh("echo 4 > v")
	for _, version := range []string{"2\n", "1\n"} {
		assert.Equal(t, version, c.Call("read", args{"path": "v", "checkpoint": "previous"}).Content)
		c.Call("restore", previous)
		assert.Equal(t, version, c.Sh("cat v"))
	}
	undo := c.Call("restore", previous).Undo
	c.Try("restore", previous).Refused(t, "not_found", "history")

	// Any other restore is a step.
	c.Call("restore", args{"checkpoint": undo})
	assert.Equal(t, map[string]string{"v": "deleted", "lib/__pycache__/v.pyc": "deleted", "node_modules/.vite/results": "deleted"}, c.Call("restore", previous).Changes())
}

func TestPreviousPassesOverBackgroundProcesses(t *testing.T) {
	c := repository(t).Serve()
	// The server writes on request, so within the command that asks. Its files are known by their names, by its
	// command line, and by what it wrote unasked.
	c.Sh(`mkfifo /tmp/ask /tmp/done; echo 'echo $1 | tee -a dev.log visits' > serve`)
	server := c.Call("exec", args{"background": true, "command": `echo start | dd of=visits; echo ready
		while read n < /tmp/ask; do sh serve $n >> output; echo > /tmp/done; done`}).Process
	c.Call("process", args{"action": "wait", "process": server, "pattern": "ready"})
	c.Call("write", args{"path": "v", "content": "1\n"})
	c.Sh("echo 2 > v; echo a > /tmp/ask; cat /tmp/done")
	c.Sh("echo b > /tmp/ask; cat /tmp/done")
	c.Call("snapshot", nil)

	assert.Equal(t, "modified", c.Call("diff", args{"from": "previous"}).Changes()["v"])
	c.Call("sandbox", args{"action": "fork", "name": "fork", "checkpoint": "previous"})
	assert.Equal(t, "1\n", c.Call("read", args{"sandbox": "fork", "path": "v"}).Content)
	c.Call("restore", previous)
	assert.Equal(t, "1\n", c.Sh("cat v"))

	// To delete or empty such a file is a step all the same.
	for _, command := range []string{"rm visits", ": > visits"} {
		c.Sh(command)
		c.Call("restore", previous)
		assert.Equal(t, "1\nstart\n", c.Sh("cat v visits"))
	}
}

func TestPreviousTakesBackACommandThatOutlivedItsCall(t *testing.T) {
	c := repository(t).Serve()
	c.Sh("mkfifo /tmp/go; echo 1 > v")
	slow := c.Call("exec", args{"command": "cat /tmp/go; echo 2 > v", "wait_seconds": 0}).Process
	c.Sh("echo > /tmp/go")
	c.Call("process", args{"action": "wait", "process": slow})
	c.Call("restore", previous)
	assert.Equal(t, "1\n", c.Sh("cat v"))
}
