package e2e_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestARestorePastTheLimitSaysHowToGoOn(t *testing.T) {
	w := repository(t)
	w.Configure("workspace: {max_size: 1MiB}\n")
	c := w.Serve()
	good := c.Exec("echo work > work.txt").Checkpoint
	c.Sh("mkdir out; head -c 2000000 /dev/zero > out/big; rm a.txt")
	c.Try("restore", args{"checkpoint": "previous"}).Refused(t, "limit_exceeded", "out/", "delete", "exec", good)
	assert.Equal(t, "work\n", c.Call("read", args{"path": "work.txt", "checkpoint": "previous"}).Content)

	c.Sh("rm -r out")
	assert.Equal(t, map[string]string{"a.txt": "added"}, c.Call("restore", args{"checkpoint": good}).Changes())
}
