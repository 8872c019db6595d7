package hostedtest

import (
	"archive/tar"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"path/filepath"
	"slices"
	"strconv"
	"time"
)

// SessionLimit is the longest that a machine of Vercel's stand-in runs, as on the smallest plan.
const SessionLimit = 45 * time.Minute

func (s *Server) serveVercel() {
	s.refuse = func(w http.ResponseWriter, status int, message string) {
		if status == http.StatusTooManyRequests {
			w.Header().Set("Retry-After", "1")
		}
		answer(w, status, object{"error": object{"code": "refused", "message": message}})
	}
	s.handle("POST /v3/sandboxes", s.createInVercel)
	s.handle("GET /v2/sandboxes", func(w http.ResponseWriter, r *http.Request) {
		items, next := s.page(r.URL.Query().Get("cursor"), func(*machine) bool { return r.URL.Query().Get("project") == Project }, s.describeInVercel)
		answer(w, http.StatusOK, object{"sandboxes": items, "pagination": object{"count": len(items), "next": next}})
	})
	s.handleMachine("GET /v2/sandboxes/{machine}", func(w http.ResponseWriter, r *http.Request, m *machine) {
		if r.URL.Query().Get("resume") == "true" && !m.on() {
			if !s.succeeds(w, m.boot()) {
				return
			}
			m.offAt, m.changing = m.bootedAt.Add(m.autoStop), ""
		}
		answer(w, http.StatusOK, s.stateInVercel(m))
		m.changing = ""
	})
	s.handleMachine("DELETE /v2/sandboxes/{machine}", func(w http.ResponseWriter, _ *http.Request, m *machine) {
		s.remove(m)
		answer(w, http.StatusOK, object{"sandbox": s.describeInVercel(m)})
	})
	s.handleSession("/stop", func(w http.ResponseWriter, _ *http.Request, m *machine) {
		m.halt()
		m.changing = "snapshotting"
		answer(w, http.StatusOK, s.stateInVercel(m))
	})
	s.handleSession("/extend-timeout", func(w http.ResponseWriter, r *http.Request, m *machine) {
		var body struct{ Duration time.Duration }
		if !s.decode(w, r, &body) {
			return
		}
		offAt := m.offAt.Add(body.Duration * time.Millisecond)
		if offAt.Sub(m.bootedAt) > SessionLimit {
			s.refuse(w, http.StatusBadRequest, "the extension would exceed the maximum execution timeout")
			return
		}
		m.offAt = offAt
		answer(w, http.StatusOK, object{"session": s.describeSession(m)})
	})
	s.handleSession("/cmd", s.runInVercel)
	s.handleSession("/fs/write", s.unpackInVercel)
	s.servePorts(func(r *http.Request, m *machine) bool {
		port, _ := strconv.Atoi(r.PathValue("port"))
		return slices.Contains(m.ports, port)
	})
}

func (s *Server) handleSession(path string, handler func(http.ResponseWriter, *http.Request, *machine)) {
	s.handleMachine("POST /v2/sandboxes/sessions/{machine}"+path, func(w http.ResponseWriter, r *http.Request, m *machine) {
		if m.on() && r.PathValue("machine") == m.sessionID() {
			handler(w, r, m)
		} else {
			s.refuse(w, http.StatusGone, "the session has stopped")
		}
	})
}

func (s *Server) createInVercel(w http.ResponseWriter, r *http.Request) {
	body := struct {
		ProjectID, Name string
		Tags            map[string]string
		Ports           []int
		Timeout         time.Duration
		Persistent      bool
		NetworkPolicy   struct{ Mode string }
	}{Persistent: true, Timeout: 300_000}
	if !s.decode(w, r, &body) {
		return
	}
	tooLong := slices.ContainsFunc(slices.Collect(maps.Values(body.Tags)), func(value string) bool { return len(value) > 256 })
	switch {
	case body.ProjectID != Project:
		s.refuse(w, http.StatusNotFound, "no such project")
	case len(body.Tags) > 5 || tooLong || body.Timeout*time.Millisecond > SessionLimit:
		s.refuse(w, http.StatusBadRequest, "the tags or the timeout are beyond the limits")
	default:
		if m := s.create(w, body.Name, body.Tags); m != nil {
			m.closed, m.forgets, m.ports, m.autoStop = body.NetworkPolicy.Mode == "deny-all", !body.Persistent, body.Ports, body.Timeout*time.Millisecond
			m.offAt, m.changing = m.bootedAt.Add(m.autoStop), "pending"
			answer(w, http.StatusOK, s.stateInVercel(m))
		}
	}
}

func (s *Server) runInVercel(w http.ResponseWriter, r *http.Request, m *machine) {
	var body struct {
		Command    string
		Args       []string
		Wait, Logs bool
	}
	if !s.decode(w, r, &body) {
		return
	}
	if !body.Wait {
		s.refuse(w, http.StatusBadRequest, "the stand-in has no detached commands")
		return
	}
	w.Header().Set("Content-Type", "application/x-ndjson")
	lines := json.NewEncoder(w)
	command := object{"id": "cmd", "name": body.Command, "args": body.Args, "cwd": "/", "sessionId": m.sessionID(), "startedAt": time.Now().UnixMilli(), "exitCode": nil}
	_ = lines.Encode(object{"command": command})
	var output string
	output, command["exitCode"] = s.run(m, nil, append([]string{body.Command}, body.Args...)...)
	if body.Logs {
		_ = lines.Encode(object{"stream": "stdout", "data": output})
	}
	_ = lines.Encode(object{"command": command})
}

func (s *Server) unpackInVercel(w http.ResponseWriter, r *http.Request, m *machine) {
	unzipped, err := gzip.NewReader(r.Body)
	if !s.succeeds(w, err) {
		return
	}
	for archive := tar.NewReader(unzipped); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			answer(w, http.StatusOK, object{})
			return
		}
		if !s.succeeds(w, err) || !s.write(w, m, filepath.Join(r.Header.Get("X-Cwd"), header.Name), archive) {
			return
		}
	}
}

func (m *machine) sessionID() string { return fmt.Sprint(m.id, "~", m.boots) }

// commonInVercel has the fields that a machine shares with its session.
func (s *Server) commonInVercel(m *machine) object {
	status, mode := "stopped", "allow-all"
	if m.on() {
		status = "running"
	}
	if m.closed && !s.keepsNetwork {
		mode = "deny-all"
	}
	return object{
		"status": cmp.Or(m.changing, status), "networkPolicy": object{"mode": mode}, "vcpus": 2, "memory": 4096, "region": "iad1", "cwd": "/",
		"createdAt": m.created.UnixMilli(), "updatedAt": time.Now().UnixMilli(),
	}
}

func (s *Server) describeInVercel(m *machine) object {
	described := s.commonInVercel(m)
	maps.Copy(described, object{"name": m.name, "persistent": !m.forgets, "currentSessionId": m.sessionID()})
	if m.tags != nil {
		described["tags"] = m.tags
	}
	return described
}

func (s *Server) describeSession(m *machine) object {
	described, started := s.commonInVercel(m), m.bootedAt.UnixMilli()
	maps.Copy(described, object{"id": m.sessionID(), "requestedAt": started, "startedAt": started, "timeout": m.offAt.Sub(m.bootedAt).Milliseconds()})
	return described
}

func (s *Server) stateInVercel(m *machine) object {
	routes := []object{}
	for _, port := range m.ports {
		routes = append(routes, object{"port": port, "subdomain": m.id, "url": s.PortURL(m.id, strconv.Itoa(port))})
	}
	return object{"sandbox": s.describeInVercel(m), "session": s.describeSession(m), "routes": routes}
}
