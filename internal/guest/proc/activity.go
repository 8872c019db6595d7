package proc

import (
	"context"
	"slices"
	"sync"
	"time"

	"sandbox-mcp/internal/guest/wire"
)

// An activityLog runs a table's commands, and remembers when they ran with no call waiting for them.
type activityLog struct {
	table *Table

	mu         sync.Mutex
	waiting    int      // calls, each for the command that it started
	busy       bool     // processes were alive at the last look
	background int64    // see [wire.Activity]
	overdue    []string // commands that took longer than their calls would wait
	lateEnd    int64    // when the last of those ended by itself
}

func (a *activityLog) exec(ctx context.Context, request wire.ExecRequest) (wire.Result, error) {
	a.begin()
	defer a.end()
	defer a.table.Around(ctx, request)()
	result, err := a.table.exec(ctx, request)
	if result.Running && !request.Background {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.overdue = append(a.overdue, result.Process)
	}
	return result, err
}

func (a *activityLog) attach(ctx context.Context, request wire.ExecRequest, stream *wire.Stream) error {
	a.begin()
	after := a.table.Around(ctx, request)
	end := sync.OnceFunc(func() {
		after()
		a.end()
	})
	defer end()
	return a.table.attach(ctx, request, stream, end)
}

func (a *activityLog) begin() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.look()
	a.waiting++
}

func (a *activityLog) end() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.waiting--
	a.look()
}

// look brings the log up to date. Processes start only within a call, so none is missed between two looks.
func (a *activityLog) look() {
	wasBusy := a.busy
	if a.waiting == 0 {
		a.busy = a.table.Busy()
	}
	// What was alive at the last look may have gone on until just now.
	if wasBusy || a.busy {
		a.background = time.Now().UnixNano()
	}
	a.overdue = slices.DeleteFunc(a.overdue, func(id string) bool {
		p, err := a.table.find(id)
		if err != nil {
			return true
		}
		state := a.table.state(p)
		if !state.Running && !state.Killed {
			a.lateEnd = max(a.lateEnd, p.ended.UnixNano())
		}
		return !state.Running
	})
}

func (a *activityLog) report(context.Context, wire.None) (wire.Activity, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.look()
	report := wire.Activity{Now: time.Now().UnixNano(), Background: a.background, Foreground: a.lateEnd}
	if a.waiting > 0 {
		report.Foreground = report.Now
	}
	for _, p := range a.table.all() {
		if !isClosed(p.done) && len(report.Commands) < wire.MaxActiveCommands {
			report.Commands = append(report.Commands, p.title)
		}
	}
	return report, nil
}
