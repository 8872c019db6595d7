package gitserver

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/gitrepo"
)

const (
	reportBand  = 1
	messageBand = 2
)

// advertiseForPush lists the remote's refs. From those the sandbox's git decides by itself about fast-forwards,
// --force-with-lease and --dry-run.
func (e exchange) advertiseForPush(ctx context.Context) error {
	refs, err := e.list(ctx)
	if err != nil {
		return err
	}
	var lines []string
	for _, ref := range refs {
		if ref.Pushable() {
			lines = append(lines, ref.ID+" "+ref.Name)
		}
	}
	if len(lines) == 0 {
		digits := map[string]int{"sha1": 40, "sha256": 64}[e.mirror.Format]
		lines = []string{strings.Repeat("0", digits) + " capabilities^{}"}
	}
	lines[0] += "\x00report-status delete-refs side-band-64k quiet atomic ofs-delta no-thin push-options object-format=" + e.mirror.Format
	writePackets(e.w, "# service="+receivePack+"\n")
	writePackets(e.w, lines...)
	return nil
}

// receive takes a push, and reports on each ref as a remote does.
func (e exchange) receive(ctx context.Context, body io.Reader) error {
	push, err := readPush(body)
	if err != nil || len(push.Updates) == 0 { // Git sends an empty request ahead of a large one.
		return err
	}
	var pushed gitrepo.Pushed
	err = e.gate.Read(ctx, e.Request, "compare a push with", func() error { return e.mirror.Examine(ctx, push, body) })
	// Git reads no answer until it has sent all, and only then can the server notice that git has gone.
	_, _ = io.Copy(io.Discard, body)
	if err == nil {
		pushed, err = e.gate.Push(ctx, e.Request, push, func() (gitrepo.Pushed, error) { return e.mirror.Push(ctx, push) })
	}
	if err != nil {
		why := "failed"
		if errors.Is(err, errs.ApprovalRequired) {
			why = "needs approval"
		} else if errors.Is(err, errs.Denied) {
			why = "denied"
		}
		pushed = gitrepo.Pushed{Refusals: slices.Repeat([]string{why}, len(push.Updates)), Messages: err.Error() + "\n"}
	}
	lines := []string{"unpack ok\n"}
	for i, u := range push.Updates {
		if pushed.Refusals[i] == "" {
			lines = append(lines, "ok "+u.Ref+"\n")
		} else {
			lines = append(lines, "ng "+u.Ref+" "+pushed.Refusals[i]+"\n")
		}
	}
	var report strings.Builder
	writePackets(&report, lines...)
	writeBand(e.w, messageBand, pushed.Messages)
	writeBand(e.w, reportBand, report.String())
	writePackets(e.w)
	return nil
}

// readPush reads a request up to its pack.
func readPush(body io.Reader) (*gitrepo.Push, error) {
	lines, err := readPackets(body)
	if err != nil {
		return nil, err
	}
	push := &gitrepo.Push{}
	var capabilities []string
	for _, line := range lines {
		line, asked, _ := strings.Cut(line, "\x00")
		capabilities = append(capabilities, strings.Fields(asked)...)
		fields := strings.Split(line, " ")
		if fields[0] == "shallow" { // The mirror fetches what history it needs.
			continue
		}
		if len(fields) != 3 {
			return nil, errMalformed
		}
		for i, id := range fields[:2] {
			if strings.Trim(id, "0") == "" {
				fields[i] = ""
			}
		}
		push.Updates = append(push.Updates, gitrepo.Update{Old: fields[0], New: fields[1], Ref: fields[2]})
	}
	push.Atomic = slices.Contains(capabilities, "atomic")
	if slices.Contains(capabilities, "push-options") {
		push.Options, err = readPackets(body)
	}
	return push, err
}
