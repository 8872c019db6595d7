package e2e_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"sandbox-mcp/test/e2e"
)

func TestTheApplyQuestionGivesAPersonsRemedy(t *testing.T) {
	w := world(t)
	w.Configure("policy: {default: allow, capabilities: {apply: ask}}\n")
	w.Put(".gitignore", "*.log\n")
	w.Commit("Ignore logs")
	p := approving(nil)
	c := w.ServeTo(e2e.ClientOptions{Elicit: p.answer})
	c.Sh("echo x > kept; echo x > run.log")
	assert.Contains(t, c.Call("apply", nil).Text, "name it in paths")
	p.onlyQuestion(t)
	assert.Contains(t, p.asked[0], "To apply one that is needed, run `sandbox-mcp apply PATH`.")
}
