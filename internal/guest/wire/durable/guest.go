package durable

import (
	"io"
	"sync"
)

// A host starts each connection with a hello: one of these bytes, and the link's id.
const (
	helloNew    = 'N'
	helloAgain  = 'A'
	helloHangUp = 'H'
)

func hello(purpose byte, id ID) []byte { return append([]byte{purpose}, id[:]...) }

// IsHello reports whether a connection that starts with this byte is for a [Listener].
func IsHello(first byte) bool {
	return first == helloNew || first == helloAgain || first == helloHangUp
}

// A Listener has the guest's ends of its links. The zero value is ready.
type Listener struct {
	mu    sync.Mutex
	links map[ID]*Link
}

// Serve takes a connection from a host, and closes it. If that starts a link, Serve calls use with it, and closes the
// link afterwards. If it continues one, Serve returns when the connection has ended.
func (ls *Listener) Serve(conn io.ReadWriteCloser, use func(*Link)) {
	var greeting [1 + len(ID{})]byte
	if _, err := io.ReadFull(conn, greeting[:]); err != nil {
		_ = conn.Close()
		return
	}
	purpose, id := greeting[0], ID(greeting[1:])
	ls.mu.Lock()
	l, known := ls.links[id]
	starts := purpose == helloNew && !known
	if starts {
		if ls.links == nil {
			ls.links = map[ID]*Link{}
		}
		l = newLink(id)
		ls.links[id] = l
	}
	ls.mu.Unlock()

	switch c := l.admit(conn, purpose); {
	case c == nil:
		_, _ = conn.Write(frame{kind: kindUnknown}.append(nil)) // If this fails, the host asks again.
		_ = conn.Close()
	case starts:
		use(l)
		_ = l.Close()
		ls.mu.Lock()
		defer ls.mu.Unlock()
		delete(ls.links, id)
	default:
		<-c.gone
	}
}

// admit acts on a hello, and returns nil unless conn then carries the link. The link may be nil.
func (l *Link) admit(conn io.ReadWriteCloser, purpose byte) *connection {
	if l == nil {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if purpose == helloHangUp {
		l.end(io.EOF)
	}
	if l.ended || l.leaving {
		return nil
	}
	return l.attach(conn, nil)
}
