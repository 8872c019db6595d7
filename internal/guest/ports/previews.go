package ports

import (
	"context"
	"sync"
	"time"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
)

// closeTimeout is how long a host may take to close a preview.
const closeTimeout = 5 * time.Second

// previews knows which ports hosts show, so that one process can close the preview of another.
type previews struct {
	mu   sync.Mutex
	open map[*preview]int // the port
}

type preview struct {
	askToClose func()
	closed     chan struct{}
}

func (s *previews) hold(ctx context.Context, port int, stream *wire.Stream) error {
	asked, ask := context.WithCancel(ctx)
	defer ask()
	p := &preview{askToClose: ask, closed: make(chan struct{})}
	s.mu.Lock()
	s.open[p] = port
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.open, p)
		close(p.closed)
	}()
	if err := stream.Send(wire.None{}); err != nil {
		return err
	}
	<-asked.Done()
	_ = stream.CloseWrite() // It fails only with ctx.
	<-ctx.Done()
	return nil
}

func (s *previews) close(ctx context.Context, port int) (found bool, err error) {
	var closing []*preview
	s.mu.Lock()
	for p, shown := range s.open {
		if shown == port {
			p.askToClose()
			closing = append(closing, p)
		}
	}
	s.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, closeTimeout)
	defer cancel()
	for _, p := range closing {
		select {
		case <-p.closed:
		case <-ctx.Done():
			return false, errs.Unavailable.Errorf("the process that opened the preview of port %d does not answer; end that process", port)
		}
	}
	return len(closing) > 0, nil
}
