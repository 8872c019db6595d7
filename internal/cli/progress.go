package cli

import (
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/schollz/progressbar/v3"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

const (
	// progressDelay keeps quick work from flashing a bar.
	progressDelay    = 300 * time.Millisecond
	progressInterval = 100 * time.Millisecond

	barWidth = 20
	// barRoom is the columns that the bar and its percentage take beside the message.
	barRoom   = barWidth + 12
	eraseLine = "\r\x1b[K"
)

// A progress draws the latest state of long work on one line of a terminal.
type progress struct {
	terminal *os.File
	stopped  chan struct{}
	drawer   sync.WaitGroup

	mu              sync.Mutex
	latest          service.Progress
	begun, stopping bool
}

func newProgress(terminal *os.File) *progress {
	return &progress{terminal: terminal, stopped: make(chan struct{})}
}

// update may be called from any goroutine, and never waits for the terminal.
func (p *progress) update(state service.Progress) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.latest = state
	if !p.begun && !p.stopping {
		p.begun = true
		p.drawer.Go(p.draw)
	}
}

// stop erases the line, and nothing is drawn after it. It can be repeated.
func (p *progress) stop() {
	p.mu.Lock()
	if !p.stopping {
		p.stopping = true
		close(p.stopped)
	}
	p.mu.Unlock()
	p.drawer.Wait()
}

func (p *progress) draw() {
	if !p.pause(progressDelay) {
		return
	}
	defer fmt.Fprint(p.terminal, eraseLine)
	var bar *progressbar.ProgressBar
	var total int64
	for drawing := true; drawing; drawing = p.pause(progressInterval) {
		p.mu.Lock()
		state := p.latest
		p.mu.Unlock()
		// A bar that was full draws no more, so the next step needs a new one.
		if bar == nil || state.Total != total || bar.IsFinished() && state.Done < total {
			fmt.Fprint(p.terminal, eraseLine)
			bar, total = p.newBar(state.Total), state.Total
		}
		room := max(int(terminalSize(p.terminal).Cols)-barRoom, barWidth)
		bar.Describe(text.Shorten(text.Line(state.Message), room))
		if total > 0 {
			_ = bar.Set64(min(state.Done, total)) // a bar that cannot be drawn fails nothing
		} else {
			_ = bar.Add(1)
		}
	}
}

// pause waits, and reports whether to draw again.
func (p *progress) pause(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-p.stopped:
		return false
	}
}

func (p *progress) newBar(total int64) *progressbar.ProgressBar {
	if total <= 0 {
		total = -1 // a spinner
	}
	return progressbar.NewOptions64(total,
		progressbar.OptionSetWriter(p.terminal),
		progressbar.OptionSetWidth(barWidth),
		progressbar.OptionSetPredictTime(false),
		progressbar.OptionSetElapsedTime(false),
		progressbar.OptionSetSpinnerChangeInterval(0), // any other value starts a goroutine
	)
}
