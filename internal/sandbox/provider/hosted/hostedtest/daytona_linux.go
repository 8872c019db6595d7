package hostedtest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"
)

func (s *Server) serveDaytona() {
	s.refuse = func(w http.ResponseWriter, status int, message string) {
		if status == http.StatusTooManyRequests {
			w.Header().Set("Retry-After-Sandbox-Create", "1")
		}
		answer(w, status, object{"statusCode": status, "error": http.StatusText(status), "message": message})
	}
	s.handle("POST /sandbox", s.createInDaytona)
	s.handle("GET /sandbox", func(w http.ResponseWriter, r *http.Request) {
		var wanted map[string]string
		_ = json.Unmarshal([]byte(r.URL.Query().Get("labels")), &wanted) // No filter matches all.
		items, next := s.page(r.URL.Query().Get("cursor"), func(m *machine) bool {
			for name, value := range wanted {
				if m.tags[name] != value {
					return false
				}
			}
			return true
		}, s.describeInDaytona)
		answer(w, http.StatusOK, object{"items": items, "nextCursor": next})
	})
	s.handleMachine("GET /sandbox/{machine}", func(w http.ResponseWriter, _ *http.Request, m *machine) {
		answer(w, http.StatusOK, s.describeInDaytona(m))
		m.changing = ""
	})
	// change adds a call that is refused while the state is changing.
	change := func(pattern string, act func(*machine) error) {
		s.handleMachine(pattern, func(w http.ResponseWriter, _ *http.Request, m *machine) {
			if m.changing != "" {
				s.refuse(w, http.StatusConflict, "Sandbox state change in progress")
			} else if s.succeeds(w, act(m)) {
				answer(w, http.StatusOK, s.describeInDaytona(m))
			}
		})
	}
	change("POST /sandbox/{machine}/start", func(m *machine) error {
		m.changing = "starting"
		m.noteActivity()
		return m.boot()
	})
	change("POST /sandbox/{machine}/stop", func(m *machine) error {
		m.changing = "stopping"
		m.halt()
		return nil
	})
	change("DELETE /sandbox/{machine}", func(m *machine) error {
		s.remove(m)
		return nil
	})
	s.handleMachine("POST /sandbox/{machine}/autostop/{minutes}", func(w http.ResponseWriter, r *http.Request, m *machine) {
		minutes, _ := strconv.Atoi(r.PathValue("minutes"))
		m.autoStop = time.Duration(minutes) * time.Minute
		m.noteActivity()
		answer(w, http.StatusOK, s.describeInDaytona(m))
	})
	s.handleMachine("POST /sandbox/{machine}/last-activity", func(w http.ResponseWriter, _ *http.Request, m *machine) {
		m.noteActivity()
		w.WriteHeader(http.StatusCreated)
	})
	s.handleMachine("GET /sandbox/{machine}/ports/{port}/preview-url", func(w http.ResponseWriter, r *http.Request, m *machine) {
		answer(w, http.StatusOK, object{"sandboxId": m.id, "url": s.PortURL(m.id, r.PathValue("port")), "token": m.previewToken()})
	})
	s.servePorts(func(r *http.Request, m *machine) bool {
		return r.Header.Get("X-Daytona-Preview-Token") == m.previewToken()
	})
	s.serveToolbox()
}

func (s *Server) createInDaytona(w http.ResponseWriter, r *http.Request) {
	body := struct {
		Name               string
		Labels             map[string]string
		NetworkBlockAll    bool
		AutoStopInterval   int
		AutoDeleteInterval int
		BuildInfo          struct{ DockerfileContent string }
	}{AutoStopInterval: 15, AutoDeleteInterval: -1}
	if !s.decode(w, r, &body) {
		return
	}
	if m := s.create(w, body.Name, body.Labels); m != nil {
		m.closed, m.forgets, m.autoStop = body.NetworkBlockAll, body.AutoDeleteInterval >= 0, time.Duration(body.AutoStopInterval)*time.Minute
		m.image, m.changing = strings.TrimSpace(strings.TrimPrefix(body.BuildInfo.DockerfileContent, "FROM ")), "creating"
		m.noteActivity()
		answer(w, http.StatusOK, s.describeInDaytona(m))
	}
}

func (s *Server) serveToolbox() {
	handle := func(path string, handler func(http.ResponseWriter, *http.Request, *machine)) {
		s.handleMachine("POST /toolbox/{machine}"+path, func(w http.ResponseWriter, r *http.Request, m *machine) {
			if !m.on() || m.changing != "" {
				s.refuse(w, http.StatusBadRequest, "Is the Sandbox started?")
				return
			}
			m.noteActivity()
			handler(w, r, m)
		})
	}
	handle("/process/execute", func(w http.ResponseWriter, r *http.Request, m *machine) {
		var body struct{ Command string }
		if s.decode(w, r, &body) {
			output, exitCode := s.run(m, nil, "sh", "-c", body.Command)
			answer(w, http.StatusOK, object{"exitCode": exitCode, "result": output})
		}
	})
	handle("/files/upload-v2", func(w http.ResponseWriter, r *http.Request, m *machine) {
		var content io.Reader = r.Body
		if form, err := r.MultipartReader(); err == nil {
			if content, err = form.NextPart(); !s.succeeds(w, err) {
				return
			}
		}
		if s.write(w, m, r.URL.Query().Get("path"), content) {
			answer(w, http.StatusOK, object{})
		}
	})
}

func (m *machine) noteActivity() {
	m.offAt = time.Time{}
	if m.autoStop > 0 {
		m.offAt = time.Now().Add(m.autoStop)
	}
}

func (m *machine) previewToken() string { return fmt.Sprint("preview-", m.id, "-", m.boots) }

func (s *Server) describeInDaytona(m *machine) object {
	desired := "stopped"
	if m.deleted {
		desired = "destroyed"
	} else if m.on() {
		desired = "started"
	}
	state, reason := cmp.Or(m.changing, desired), ""
	if m.image == MissingImage && m.changing == "" {
		state, reason = "build_failed", "pull access denied for "+m.image
	}
	return object{
		"id": m.id, "name": m.name, "labels": m.tags, "state": state, "desiredState": desired, "errorReason": reason, "public": false,
		"networkBlockAll": m.closed && !s.keepsNetwork, "autoStopInterval": int(m.autoStop.Minutes()), "toolboxProxyUrl": s.URL + "/toolbox",
	}
}
