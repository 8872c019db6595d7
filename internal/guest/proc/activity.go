package proc

import (
	"context"
	"slices"
	"sync"
	"time"

	"sandbox-mcp/internal/guest/wire"
)

// An activityLog records when processes ran with no call waiting for them. The host uses it to tell a call's changes
// from those of background processes.
type activityLog struct {
	table *Table

	mu         sync.Mutex
	waiting    int      // calls, each for the command that it started
	busy       bool     // processes were alive at the last update
	background int64    // see [wire.Activity]
	overdue    []string // commands that took longer than their calls would wait
	lateEnd    int64    // when the last of those ended by itself
}

func (a *activityLog) begin() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.update()
	a.waiting++
}

func (a *activityLog) end() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.waiting--
	a.update()
}

// addOverdue records a command that is still running when its call returns.
func (a *activityLog) addOverdue(id string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.overdue = append(a.overdue, id)
}

// update brings the log up to date. Processes start only during a call, so none is missed between two updates.
func (a *activityLog) update() {
	wasBusy := a.busy
	if a.waiting == 0 {
		a.busy = a.table.Busy()
	}
	// What was alive at the last update may have run until just now.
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
	a.update()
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
