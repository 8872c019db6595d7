package hostedtest

import (
	"cmp"
	"errors"
	"io"
	"maps"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/gorilla/websocket"
)

// spriteIdle is how long a sprite stays awake after its last command. The stand-in's then lose their processes at
// once, which the real ones do some time later.
const spriteIdle = 30 * time.Second

func (s *Server) serveSprites() {
	s.refuse = func(w http.ResponseWriter, status int, message string) {
		body := object{"error": "refused", "message": message}
		if status == http.StatusTooManyRequests {
			body["error"], body["retry_after_seconds"] = "sprite_creation_rate_limited", 1
		}
		answer(w, status, body)
	}
	type settings struct {
		Name   string   `json:"name"`
		Labels []string `json:"labels"`
	}
	tagsOf := func(body settings) map[string]string {
		tags := map[string]string{}
		for _, label := range body.Labels {
			tags[label] = ""
		}
		return tags
	}
	s.handle("POST /v1/sprites", func(w http.ResponseWriter, r *http.Request) {
		var body settings
		if !s.decode(w, r, &body) {
			return
		}
		if m := s.create(w, body.Name, tagsOf(body)); m != nil {
			m.offAt = time.Now().Add(spriteIdle)
			answer(w, http.StatusCreated, describeSprite(m))
		}
	})
	s.handle("GET /v1/sprites", func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		items, next := s.page(query.Get("continuation_token"), func(m *machine) bool { return strings.HasPrefix(m.name, query.Get("prefix")) }, describeSprite)
		answer(w, http.StatusOK, object{"sprites": items, "has_more": next != nil, "next_continuation_token": next})
	})
	s.handleMachine("GET /v1/sprites/{machine}", func(w http.ResponseWriter, _ *http.Request, m *machine) {
		answer(w, http.StatusOK, describeSprite(m))
	})
	s.handleMachine("PUT /v1/sprites/{machine}", func(w http.ResponseWriter, r *http.Request, m *machine) {
		var body settings
		if s.decode(w, r, &body) {
			m.tags = tagsOf(body)
			answer(w, http.StatusOK, describeSprite(m))
		}
	})
	s.handleMachine("DELETE /v1/sprites/{machine}", func(w http.ResponseWriter, _ *http.Request, m *machine) {
		s.remove(m)
		w.WriteHeader(http.StatusNoContent)
	})
	s.handleMachine("POST /v1/sprites/{machine}/policy/network", func(w http.ResponseWriter, r *http.Request, m *machine) {
		type rule struct{ Domain, Action string }
		var body struct{ Rules []rule }
		if s.decode(w, r, &body) {
			m.closed = slices.Equal(body.Rules, []rule{{"*", "deny"}})
			w.WriteHeader(http.StatusNoContent)
		}
	})
	s.handleMachine("GET /v1/sprites/{machine}/policy/network", func(w http.ResponseWriter, _ *http.Request, m *machine) {
		rules := []object{}
		if m.closed && !s.keepsNetwork {
			rules = append(rules, object{"domain": "*", "action": "deny"})
		}
		answer(w, http.StatusOK, object{"rules": rules})
	})
	s.handleMachine("PUT /v1/sprites/{machine}/fs/write", s.awake(func(w http.ResponseWriter, r *http.Request, m *machine) {
		if path := r.URL.Query().Get("path"); s.write(w, m, path, r.Body) {
			answer(w, http.StatusOK, object{"path": path})
		}
	}))
	s.handleMachine("GET /v1/sprites/{machine}/exec", s.awake(func(w http.ResponseWriter, r *http.Request, m *machine) {
		cmd := m.command(r.URL.Query()["cmd"]...)
		outlives, _ := time.ParseDuration(r.URL.Query().Get("max_run_after_disconnect"))
		s.mu.Unlock()
		defer s.mu.Lock()
		if socket, err := new(websocket.Upgrader).Upgrade(w, r, nil); err == nil {
			execInSprite(socket, cmd, outlives)
		}
	}))
}

func describeSprite(m *machine) object {
	status := "cold"
	if m.on() {
		status = "running"
	}
	return object{"id": m.id, "name": m.name, "status": status, "labels": slices.Sorted(maps.Keys(m.tags)), "created_at": m.created}
}

// awake wakes a sprite, and keeps it awake while a handler runs.
func (s *Server) awake(handler func(http.ResponseWriter, *http.Request, *machine)) func(http.ResponseWriter, *http.Request, *machine) {
	return func(w http.ResponseWriter, r *http.Request, m *machine) {
		if s.succeeds(w, m.boot()) {
			m.commands++
			handler(w, r, m)
			m.commands, m.offAt = m.commands-1, time.Now().Add(spriteIdle)
		}
	}
}

// execInSprite returns when the command has ended. It kills the command's process group once that has outlived its
// connection for long enough.
func execInSprite(socket *websocket.Conn, cmd *exec.Cmd, outlives time.Duration) {
	const stdin, stdout, stderr, exit, endOfStdin = 0, 1, 2, 3, 4
	defer socket.Close()
	var writing sync.Mutex
	frames := func(kind byte) io.Writer { return frameWriter{socket, &writing, kind} }
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = frames(stdout), frames(stderr), &syscall.SysProcAttr{Setpgid: true}
	input, err := cmd.StdinPipe()
	if errors.Join(err, cmd.Start()) != nil {
		return
	}
	ended, disconnected := make(chan struct{}), make(chan struct{})
	go func() {
		for _, message, err := socket.ReadMessage(); err == nil; _, message, err = socket.ReadMessage() {
			if len(message) > 0 && message[0] == stdin {
				_, _ = input.Write(message[1:])
			} else if len(message) > 0 && message[0] == endOfStdin {
				_ = input.Close()
			}
		}
		close(disconnected)
		select {
		case <-ended:
		case <-time.After(cmp.Or(outlives, tick)):
			_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM)
		}
	}()
	_ = cmd.Wait()
	close(ended)
	_, _ = frames(exit).Write([]byte{byte(exitCodeOf(cmd))})
	select { // The service leaves it to the client to close the socket.
	case <-disconnected:
	case <-time.After(5 * time.Second):
	}
}

type frameWriter struct {
	socket *websocket.Conn
	mu     *sync.Mutex
	kind   byte
}

// Write never fails, since a command's output is dropped once its connection has ended.
func (w frameWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	_ = w.socket.WriteMessage(websocket.BinaryMessage, append([]byte{w.kind}, p...))
	return len(p), nil
}
