package gitrepo

import (
	"fmt"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
)

// withRefsAsFiles gives the private git folder of a worktree the refs that it has in a reftable repository. Its
// own tables and the shared ones cannot be joined, so the host's git lists them. Of the reflogs only the stash comes.
func (w *view) withRefsAsFiles(private tree.Entry, gitDir string) tree.Entry {
	g := inProject(gitDir).with("GIT_DIR=" + gitDir)
	listing, err := g.run(w.ctx, "for-each-ref", "--format=%(objectname) %(refname) %(symref)")
	var head, stashes string
	if err == nil {
		head, err = g.run(w.ctx, "symbolic-ref", "--quiet", "HEAD")
		head = symbolic + head
		if refused(err) {
			head, err = g.run(w.ctx, "rev-parse", "--verify", "HEAD")
		}
	}
	if err == nil && strings.Contains(listing, " refs/stash ") {
		stashes, err = g.run(w.ctx, "log", "--walk-reflogs", "--no-show-signature", "--date=raw", "--format=%H %gn <%ge> %cd%x09%gs", "refs/stash", "--")
	}
	if err != nil {
		w.fail(w.ctx.Err())
		w.warn("%s keeps its refs as a reftable, which the host's git could not read (%v), so git does not work in the sandbox of "+
			"this worktree; install git 2.45 or later", gitDir, err)
		return tree.Entry{}
	}

	d := w.edit(private)
	write := func(name, content string) {
		d.set(name, w.rewritten(tree.Entry{MTime: w.at(private, "HEAD").MTime}, content))
	}
	d.set("reftable", tree.Entry{})
	d.set("refs", folder(tree.Empty))
	write("HEAD", head+"\n")
	var packed, log strings.Builder
	for line := range strings.Lines(listing) {
		if fields := strings.Fields(line); len(fields) == 2 {
			fmt.Fprintln(&packed, fields[0], fields[1])
		} else if len(fields) == 3 && isRefName(fields[1]) {
			write(fields[1], symbolic+fields[2]+"\n")
		}
	}
	write("packed-refs", packed.String())
	if stashes != "" {
		previous := strings.Repeat("0", strings.IndexByte(stashes, ' '))
		for _, line := range slices.Backward(strings.Split(stashes, "\n")) {
			fmt.Fprintln(&log, previous, scrubURLs(line))
			previous, _, _ = strings.Cut(line, " ")
		}
		write("logs/refs/stash", log.String())
	}
	settings, _ := parseConfig(w.text(w.at(private, "config")))
	write("config", string(settings.without("extensions", "refstorage").encode()))
	return d.done()
}
