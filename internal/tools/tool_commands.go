package tools

import (
	"fmt"
	"strings"
	"time"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

const (
	maxRefusals    = 10
	maxCommandText = 120
)

func execTool() tool {
	return define(spec{
		name: "exec",
		description: "Run a shell command in the sandbox, an isolated copy of the project at the same path. Each call is a fresh bash: " +
			"cd and exports do not carry over. Lists the files that it changed; restore undoes them. " +
			"A command that outlasts wait_seconds goes on, and gives a process id.",
		effect: destructive | openWorld,
		params: []param{
			{name: "command", doc: "A shell line or script", required: true},
			{name: "cwd", doc: "Folder to run in"},
			{name: "env", doc: "More environment variables"},
			{name: "stdin", doc: "Standard input"},
			{name: "timeout_seconds", doc: "Kill it after this long (default never)"},
			{name: "wait_seconds", doc: "Return after this long and let it run on (default 45)"},
			{name: "background", doc: "Return at once with input open, as for a server"},
			{name: "tty", doc: "Run on a terminal with input open"},
		},
	}, (*service.Service).Exec, func(p *printer, _ service.ExecRequest, result service.ExecResult) {
		renderCommand(p, result)
	})
}

func processTool() tool {
	return define(spec{
		name: "process",
		description: "Act on a command that exec left running or whose output was cut: list them and daemons, page or filter all of its output, " +
			"wait for its end or a pattern, send it input, or kill it and its descendants.",
		effect: destructive | openWorld,
		params: []param{
			{name: "action", required: true, enum: []string{
				service.ProcessList, service.ProcessOutput, service.ProcessWait, service.ProcessInput, service.ProcessKill,
			}},
			{name: "process", doc: "The id from exec or list"},
			{name: "input", doc: "input: text to send; add \\n for Enter"},
			{name: "close_stdin", doc: "input: then end its input"},
			{name: "wait_seconds", doc: "How long to wait (wait: default 45)"},
			{name: "pattern", doc: "RE2. output: only matching lines; wait: until a line matches"},
			{name: "offset", doc: "output: first line, from 1"},
			{name: "limit", doc: "output: most lines"},
		},
	}, (*service.Service).Process, renderProcess)
}

func renderProcess(p *printer, request service.ProcessRequest, result service.ExecResult) {
	if request.Action == service.ProcessList {
		renderProcesses(p, result.Processes)
		return
	}
	if request.Action == service.ProcessOutput && request.Pattern != "" && result.Stdout+result.Stderr == "" {
		p.line("[no line matches]")
	}
	renderCommand(p, result)
}

func renderCommand(p *printer, r service.ExecResult) {
	p.block(numbered(text.Plain(r.Stdout), r.StdoutLines))
	if stderr := text.Plain(r.Stderr); stderr != "" {
		p.line("[stderr]")
		p.block(numbered(stderr, r.StderrLines))
	}
	p.line("[%s]", commandState(r))
	switch {
	case r.NextOffset > 0:
		p.line("More output: call process with action=output, process=%s, offset=%d.", r.Process, r.NextOffset)
	case r.Truncated:
		p.line("The output was cut. To page or filter all of it, call process with action=output, process=%s.", r.Process)
	}
	for _, limit := range r.Limits {
		p.line("%s", limit)
	}
	for i, refused := range r.Refused {
		if i == maxRefusals {
			p.line("%d more connections were refused.", len(r.Refused)-i)
			break
		}
		p.line("%s", refused.Reason)
	}
	p.changes("changed", r.Changes)
	p.checkpoint(r.Checkpoint)
}

func commandState(r service.ExecResult) string {
	switch {
	case r.ExitCode == nil && r.Matched:
		return fmt.Sprintf("the pattern matched; process %s is still running", r.Process)
	case r.ExitCode == nil:
		return fmt.Sprintf("still running as process %s; use the process tool to wait, read, send input or kill", r.Process)
	case r.TimedOut:
		return fmt.Sprintf("timed out and was killed; exit code %d", *r.ExitCode)
	case r.Killed:
		return fmt.Sprintf("killed; exit code %d", *r.ExitCode)
	}
	return fmt.Sprintf("exit code %d", *r.ExitCode)
}

// numbered puts the line number before each line that a pattern selected, so that the model can use it as an
// offset.
func numbered(output string, numbers []int) string {
	if len(numbers) == 0 {
		return output
	}
	var b strings.Builder
	for line := range strings.Lines(output) {
		if len(numbers) > 0 {
			fmt.Fprintf(&b, "%d: ", numbers[0])
			numbers = numbers[1:]
		}
		b.WriteString(line)
	}
	return b.String()
}

func renderProcesses(p *printer, processes []service.Process) {
	if len(processes) == 0 {
		p.line("No command is running, and no output is kept.")
	}
	for _, process := range processes {
		took, command := (time.Duration(process.DurationMS) * time.Millisecond).Round(time.Second/10), text.Shorten(text.Line(process.Command), maxCommandText)
		if process.Daemon {
			p.line("%s  running as a daemon, %s: %s", process.Process, took, command)
			continue
		}
		state := "running"
		if process.ExitCode != nil {
			state = fmt.Sprintf("exit code %d", *process.ExitCode)
		}
		p.line("%s  %s, %s, %s of output: %s", process.Process, state, took, text.Size(process.OutputBytes), command)
	}
}
