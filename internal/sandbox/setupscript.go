package sandbox

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// setupTail is how much of a failed step's output is shown.
const setupTail = 4000

// runSetup runs the steps in one shell, which prints a mark before each.
func runSetup(ctx context.Context, conn *Conn, run *setupRun) error {
	steps := run.cfg.Config.Workspace.Setup
	env, err := conn.Env()
	if err != nil {
		return err
	}
	env.Vars = slices.DeleteFunc(append(env.Vars, run.extra.Vars...), wire.NamesEditor)
	env.Secrets = append(env.Secrets, run.extra.Secrets...)
	minFree := new(int64(conn.Config().Config.Resources.MinFreeDisk))
	log := &setupLog{mark: rand.Text(), steps: steps, report: progressOf(ctx)}
	// A step that exits with 0 ends its shell, and the next gets a new one.
	for first := 0; first < len(steps); first = log.step + 1 {
		log.step = first
		command, err := wire.Start(ctx, conn.Session, wire.ExecRequest{Command: setupScript(log.mark, steps, first), Env: env.Vars, Secrets: env.Secrets, Owner: run.owner, MinFreeDisk: minFree})
		if err != nil {
			return err
		}
		run.process.Store(&command.Process)
		_ = command.CloseWrite() // Wait reports a lost connection.
		result, err := command.Wait(log, log)
		if err != nil {
			return err
		}
		if result.ExitCode != 0 {
			run.failed, run.blocked = true, slices.ContainsFunc(result.Notices, func(n wire.Notice) bool { return n.Approval != "" })
			return log.failure(result)
		}
	}
	return nil
}

func setupScript(mark string, steps []config.Step, first int) string {
	var script strings.Builder
	script.WriteString(": workspace.setup\n") // It names the script in the list of processes.
	// Descriptor 9 keeps the marks in sight, whatever a step redirects.
	script.WriteString("exec 2>&1 9>&1\n")
	say := func(step, member int) string { return fmt.Sprintf("echo %s:%d:%d >&9", mark, step, member) }
	for i := first; i < len(steps); i++ {
		script.WriteString(say(i, 0) + "\n")
		if len(steps[i].Parallel) == 0 {
			fmt.Fprintf(&script, "eval %s\n_status=$?; [ $_status = 0 ] || exit $_status\n", text.Quote(steps[i].Run))
		}
		for j, command := range steps[i].Parallel {
			fmt.Fprintf(&script, "(eval %s) &\n_job%d=$!\n", text.Quote(command), j)
		}
		for j := range steps[i].Parallel {
			fmt.Fprintf(&script, "wait $_job%[1]d && _status%[1]d=0 || _status%[1]d=$?\n", j)
		}
		for j := range steps[i].Parallel {
			fmt.Fprintf(&script, "[ $_status%[1]d = 0 ] || { %[2]s; exit $_status%[1]d; }\n", j, say(i, j+1))
		}
	}
	return script.String()
}

// A setupLog follows the marks in the set-up's output, and keeps the end of the current step's.
type setupLog struct {
	mark   string
	steps  []config.Step
	report func(step string, done, total int64)

	step, member int // a member, from 1, is that of a parallel group which failed
	tail         []byte
}

func (l *setupLog) Write(p []byte) (int, error) {
	l.tail = append(l.tail, p...)
	for {
		before, rest, _ := bytes.Cut(l.tail, []byte(l.mark))
		line, after, complete := bytes.Cut(rest, []byte("\n"))
		if !complete {
			break
		}
		var step, member int
		_, err := fmt.Sscanf(string(line), ":%d:%d", &step, &member)
		l.tail = slices.Concat(before, after)
		// With set -x the shell prints the command that prints a mark, too.
		if err != nil || step < l.step || step >= len(l.steps) || member < 0 || member > len(l.steps[step].Parallel) {
			continue
		}
		l.step, l.member = step, member
		if member == 0 {
			l.tail = l.tail[len(before):]
			l.report("set-up: "+text.Shorten(text.Line(l.command()), 80), int64(step), int64(len(l.steps)))
		}
	}
	l.tail = l.tail[max(0, len(l.tail)-2*setupTail):]
	return len(p), nil
}

func (l *setupLog) command() string {
	switch step := l.steps[l.step]; {
	case l.member > 0:
		return step.Parallel[l.member-1]
	case len(step.Parallel) > 0:
		return strings.Join(step.Parallel, " & ")
	default:
		return step.Run
	}
}

func (l *setupLog) failure(result wire.Result) error {
	tail := text.Tail(string(l.tail), setupTail)
	if len(tail) < len(l.tail) {
		tail = "…" + tail
	}
	lines := append([]string{strings.TrimSpace(tail)}, result.Limits...)
	for _, notice := range result.Notices {
		lines = append(lines, notice.Text)
	}
	return errs.Unavailable.Errorf("step %d of the set-up, `%s`, failed with exit code %d. The sandbox's files and history can still be used, and from now on "+
		"commands run in spite of it. Mend the cause with edit, restore or exec, and it runs again before the next command. Its output ends:\n%s",
		l.step+1, text.Shorten(l.command(), 500), result.ExitCode, strings.Join(lines, "\n"))
}
