package tools

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

const (
	// progressGap is the least time between notifications, since transports drop them in a burst.
	progressGap = 250 * time.Millisecond
	// heartbeat is the longest time between notifications, since some clients extend their timeout on progress.
	heartbeat = 10 * time.Second

	// maxEarly is how many new steps of a call are announced without that gap.
	maxEarly = 50

	maxProgressText = 200
)

// A progress sends the notifications of one call, and none after stop.
type progress struct {
	send func(count int, message string)

	mu      sync.Mutex
	count   int // the steps have different totals, and the protocol wants one rising number
	last    time.Time
	step    string // the one last announced
	early   int
	timer   *time.Timer
	stopped bool
}

func startProgress(ctx context.Context, to *server.MCPServer, token mcp.ProgressToken) *progress {
	return newProgress(func(count int, message string) {
		// A notification that cannot be sent is not missed.
		_ = to.SendNotificationToClient(ctx, string(mcp.MethodNotificationProgress),
			map[string]any{"progressToken": token, "progress": count, "message": message})
	})
}

func newProgress(send func(count int, message string)) *progress {
	p, start := &progress{send: send}, time.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.timer = time.AfterFunc(heartbeat, func() {
		p.report(service.Progress{Message: fmt.Sprintf("Still working after %s", time.Since(start).Round(time.Second))})
	})
	return p
}

func (p *progress) report(step service.Progress) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stopped {
		return
	}
	if time.Since(p.last) < progressGap {
		if step.Message == p.step || p.early == maxEarly {
			return
		}
		p.early++
	}
	message := text.Shorten(text.Line(step.Message), maxProgressText)
	if step.Total > 0 {
		message += fmt.Sprintf(" (%d%%)", min(100, 100*step.Done/step.Total))
	}
	p.count, p.last, p.step = p.count+1, time.Now(), step.Message
	p.timer.Reset(heartbeat)
	p.send(p.count, message)
}

func (p *progress) stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopped = true
	p.timer.Stop()
}
