package codex

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/cli/launch"
	"sandbox-mcp/internal/service"
)

// The names of steps in the history.
const (
	toolPatch = "apply_patch"
	toolInput = "input"
)

// quietTime is far longer than the gap between two files of a patch, and shorter than a model takes for its next step.
const quietTime = 500 * time.Millisecond

// A recorder takes the checkpoint of a step whose end the protocol does not show: a patch, which arrives as one write
// after another, or a line that is typed into a terminal. Such a step is over when another begins, or after quietTime.
type recorder struct {
	launch *launch.Launch
	keep   func(service.Notes)
	quiet  *time.Timer

	mu       sync.Mutex
	tool     string
	subjects []string // empty if no step is open
	began    time.Time
	examined fileURL // the file whose metadata Codex asked for last
}

func newRecorder(l *launch.Launch, keep func(service.Notes)) *recorder {
	r := &recorder{launch: l, keep: keep, quiet: time.NewTimer(quietTime)}
	l.Go(func(ctx context.Context) {
		for {
			select {
			case <-r.quiet.C:
				r.flush(context.WithoutCancel(ctx))
			case <-ctx.Done():
				return
			}
		}
	})
	return r
}

// include does something as a part of the open step, or else of a new one. A patch names each file only once, so a
// second change of a file belongs to the next patch.
func (r *recorder) include(ctx context.Context, tool, subject string, do func() error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if tool != toolPatch || r.tool != toolPatch || slices.Contains(r.subjects, subject) {
		r.record(ctx)
	}
	r.quiet.Stop()
	defer r.quiet.Reset(quietTime)
	if len(r.subjects) == 0 {
		r.tool, r.began = tool, time.Now()
	}
	if err := do(); err != nil {
		return err
	}
	r.subjects = append(r.subjects, subject)
	return nil
}

// noteStat and noteRead find the start of a patch that follows another at once. Codex first reads all the files of a
// patch to check it. While it applies one, it reads a file only after asking for its metadata.
func (r *recorder) noteStat(file fileURL) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.examined = file
}

func (r *recorder) noteRead(ctx context.Context, file fileURL) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if file != r.examined {
		r.record(ctx)
	}
}

// flush ends the open step, if there is one.
func (r *recorder) flush(ctx context.Context) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.record(ctx)
}

func (r *recorder) record(ctx context.Context) {
	if len(r.subjects) == 0 {
		return
	}
	request := service.RecordRequest{Tool: r.tool, Subject: strings.Join(r.subjects, ", "), Began: r.began}
	if r.tool == toolPatch {
		request.Edited = r.subjects
	}
	notes, err := r.launch.Service.Record(ctx, r.launch.Caller, request)
	if err != nil {
		notes.Notices = []string{"No checkpoint was taken after " + r.tool + ": " + err.Error() + ". The next step tries again."}
	}
	r.keep(notes)
	r.subjects = nil
}
