package hostedtest

import (
	"crypto/rand"
	"encoding/json"
	"encoding/pem"
	"errors"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider/guestbin"
)

const (
	// Token is the one that a stand-in accepts.
	Token = "stand-in-token-5b1f7c"
	// Team is that of Vercel's stand-in.
	Team = "team_standin"
	// Project is that of Vercel's stand-in.
	Project = "prj_standin"
	// MissingImage is the one image that Daytona's stand-in cannot pull.
	MissingImage = "missing:image"

	pageSize = 2
	tick     = 100 * time.Millisecond
)

// Options describe a stand-in.
type Options struct {
	Provider string // sprites, daytona or vercel

	// Guest, if set, is a build of the product that each new machine has already. That saves seconds of each test.
	Guest string
}

// A Server is a stand-in.
type Server struct {
	*httptest.Server
	options Options
	folder  string
	guest   string // a copy of that in the options
	mux     *http.ServeMux
	closing chan struct{}
	ticking sync.WaitGroup
	sockets sync.Map // the connections that have become WebSockets

	// refuse writes an error in the service's own form.
	refuse func(w http.ResponseWriter, status int, message string)

	mu           sync.Mutex
	machines     map[string]*machine
	requests     []string
	failures     []failure
	keepsNetwork bool
}

type failure struct {
	request string
	status  int
}

// Start starts a stand-in, which the caller must close.
func Start(options Options) (*Server, error) {
	folder, err := os.MkdirTemp("", "hostedtest")
	if err != nil {
		return nil, err
	}
	s := &Server{options: options, folder: folder, mux: http.NewServeMux(), closing: make(chan struct{}), machines: map[string]*machine{}}
	switch options.Provider {
	case config.ProviderSprites:
		s.serveSprites()
	case config.ProviderDaytona:
		s.serveDaytona()
	case config.ProviderVercel:
		s.serveVercel()
	default:
		return nil, errors.Join(errors.New("there is no stand-in for "+options.Provider), os.Remove(folder))
	}
	if err := s.copyGuest(); err != nil {
		return nil, errors.Join(err, os.RemoveAll(folder))
	}
	s.Server = httptest.NewUnstartedServer(s.mux)
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.Config.ConnState = func(conn net.Conn, state http.ConnState) {
		if state == http.StateHijacked {
			s.sockets.Store(conn, true)
		}
	}
	s.StartTLS()
	s.ticking.Go(func() {
		for {
			select {
			case <-time.After(tick):
				s.Age("", 0)
			case <-s.closing:
				return
			}
		}
	})
	return s, nil
}

// copyGuest puts the guest on the machines' file system, so that they can have links to it.
func (s *Server) copyGuest() error {
	if s.options.Guest == "" {
		return nil
	}
	guest, err := guestbin.Find(s.options.Guest, runtime.GOARCH)
	if err != nil {
		return err
	}
	s.guest = filepath.Join(s.folder, guest.ID)
	// A file that this process had open could not be run while a child that it forked meanwhile still has it.
	return exec.Command("install", "-m", "755", guest.Path, s.guest).Run() //nolint:noctx // It ends at once.
}

// WriteCertificate writes the file that a client must trust, as through SSL_CERT_FILE, and returns its path.
func (s *Server) WriteCertificate() (string, error) {
	path := filepath.Join(s.folder, "certificate.pem")
	return path, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.Certificate().Raw}), 0o644)
}

// Close ends and removes every machine.
func (s *Server) Close() error {
	close(s.closing)
	s.ticking.Wait()
	s.mu.Lock()
	for _, m := range s.machines {
		m.halt()
	}
	s.mu.Unlock()
	s.Server.Close()
	return os.RemoveAll(s.folder)
}

// Variables returns those that lead the product to this stand-in.
func (s *Server) Variables() map[string]string {
	return map[string]map[string]string{
		config.ProviderSprites: {"SPRITES_API_URL": s.URL, "SPRITES_TOKEN": Token},
		config.ProviderDaytona: {"DAYTONA_API_URL": s.URL, "DAYTONA_API_KEY": Token},
		config.ProviderVercel:  {"VERCEL_API_URL": s.URL, "VERCEL_TOKEN": Token, "VERCEL_TEAM_ID": Team, "VERCEL_PROJECT_ID": Project},
	}[s.options.Provider]
}

// Age lets time pass for one machine, and then stops each machine that is due.
func (s *Server) Age(name string, by time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.machines {
		if m.name == name && !m.offAt.IsZero() {
			m.bootedAt, m.offAt = m.bootedAt.Add(-by), m.offAt.Add(-by)
		}
		busy := s.options.Provider == config.ProviderSprites && m.commands > 0
		if !busy && !m.offAt.IsZero() && time.Now().After(m.offAt) {
			m.halt()
		}
	}
}

// Machines says of each machine whether it is on.
func (s *Server) Machines() map[string]bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	on := map[string]bool{}
	for _, m := range s.machines {
		if !m.deleted {
			on[m.name] = m.on()
		}
	}
	return on
}

// Requests returns the method and path of each request to the API since the last call.
func (s *Server) Requests() (requests []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	requests, s.requests = s.requests, nil
	return requests
}

// FailNext refuses the next request whose method and path contain a text. A status of 429 is a rate limit of a second.
func (s *Server) FailNext(request string, status int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failures = append(s.failures, failure{request, status})
}

// Drop cuts every WebSocket. New ones can be made.
func (s *Server) Drop() {
	for conn := range s.sockets.Range {
		_ = conn.(net.Conn).Close() // It may have ended.
	}
}

// OpenNetworks has the API report every machine's network as open, whatever it is asked for.
func (s *Server) OpenNetworks() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.keepsNetwork = true
}

// Shell runs a script in a machine that is on, outside its sandbox.
func (s *Server) Shell(name, script string) (output string, exitCode int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.run(s.machines[name], nil, "sh", "-c", script)
}

// handle adds a call of the API. The handler runs under the lock.
func (s *Server) handle(pattern string, handler http.HandlerFunc) {
	s.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		defer s.mu.Unlock()
		request := r.Method + " " + r.URL.Path
		s.requests = append(s.requests, request)
		i := slices.IndexFunc(s.failures, func(f failure) bool { return strings.Contains(request, f.request) })
		switch given := r.Header.Get("Authorization"); {
		case given != "Bearer "+Token:
			s.refuse(w, http.StatusUnauthorized, "invalid credentials: "+given)
		case s.options.Provider == config.ProviderVercel && r.URL.Query().Get("teamId") != Team:
			s.refuse(w, http.StatusForbidden, "no access to this team")
		case i >= 0:
			status := s.failures[i].status
			s.failures = slices.Delete(s.failures, i, i+1)
			s.refuse(w, status, "not now")
		default:
			handler(w, r)
		}
	})
}

// handleMachine adds a call about the machine whose name or id is in the path.
func (s *Server) handleMachine(pattern string, handler func(http.ResponseWriter, *http.Request, *machine)) {
	s.handle(pattern, func(w http.ResponseWriter, r *http.Request) {
		if m := s.find(r.PathValue("machine")); m != nil {
			handler(w, r, m)
		} else {
			s.refuse(w, http.StatusNotFound, "not found")
		}
	})
}

func (s *Server) find(key string) *machine {
	key, _, _ = strings.Cut(key, "~") // Vercel's sessions have a suffix.
	for _, m := range s.machines {
		if !m.deleted && (m.name == key || m.id == key) {
			return m
		}
	}
	return nil
}

// create makes a machine that is on, or else answers with an error and returns nil.
func (s *Server) create(w http.ResponseWriter, name string, tags map[string]string) *machine {
	if s.find(name) != nil {
		s.refuse(w, http.StatusConflict, "the name is taken")
		return nil
	}
	m := &machine{name: name, id: strings.ToLower(rand.Text()), tags: tags, created: time.Now()}
	m.folder = filepath.Join(s.folder, m.id)
	if s.options.Provider != config.ProviderDaytona { // That runs as the image's user, who is mostly root.
		m.user = ordinaryUser
	}
	if !s.succeeds(w, m.makeDisk(s.guest)) || !s.succeeds(w, m.boot()) {
		return nil
	}
	s.machines[name] = m
	return m
}

func (s *Server) remove(m *machine) {
	m.halt()
	m.deleted = true
	_ = os.RemoveAll(m.folder) // Close reports what stays.
}

func (s *Server) succeeds(w http.ResponseWriter, err error) bool {
	if err != nil {
		s.refuse(w, http.StatusInternalServerError, err.Error())
	}
	return err == nil
}

func (s *Server) decode(w http.ResponseWriter, r *http.Request, body any) bool {
	err := json.NewDecoder(r.Body).Decode(body)
	if err != nil {
		s.refuse(w, http.StatusBadRequest, err.Error())
	}
	return err == nil
}

// An object is an answer. The stand-ins spell theirs out, so that they share no type, and so no mistake, with the providers.
type object = map[string]any

func answer(w http.ResponseWriter, status int, body object) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // The client may have gone.
}

// page describes the matching machines whose names follow a cursor. The next cursor is nil after the last page.
func (s *Server) page(cursor string, matches func(*machine) bool, describe func(*machine) object) (items []object, next *string) {
	items = []object{}
	for _, name := range slices.Sorted(maps.Keys(s.machines)) {
		if m := s.machines[name]; name > cursor && !m.deleted && matches(m) {
			if len(items) == pageSize {
				return items, &cursor
			}
			items, cursor = append(items, describe(m)), name
		}
	}
	return items, nil
}

// run runs a program in a machine that is on. It releases the lock meanwhile.
func (s *Server) run(m *machine, input io.Reader, args ...string) (output string, exitCode int) {
	cmd := m.command(args...)
	cmd.Stdin = input
	s.mu.Unlock()
	defer s.mu.Lock()
	printed, _ := cmd.CombinedOutput() // The exit code tells.
	return string(printed), exitCodeOf(cmd)
}

func exitCodeOf(cmd *exec.Cmd) int { return cmd.ProcessState.ExitCode() & 0xff }

func (s *Server) write(w http.ResponseWriter, m *machine, path string, content io.Reader) bool {
	output, exitCode := s.run(m, content, "sh", "-c", `mkdir -p "${0%/*}" && cat >"$0"`, path)
	if exitCode != 0 {
		s.refuse(w, http.StatusBadRequest, output)
	}
	return exitCode == 0
}

// servePorts passes requests on to the machines' ports, where admits allows that.
func (s *Server) servePorts(admits func(*http.Request, *machine) bool) {
	s.mux.HandleFunc("/ports/{machine}/{port}/", func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		m := s.find(r.PathValue("machine"))
		if m == nil || !m.on() || !admits(r, m) {
			s.mu.Unlock()
			http.Error(w, "no such port", http.StatusNotFound)
			return
		}
		proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "machine"})
		proxy.Transport, proxy.ErrorLog = &http.Transport{DialContext: m.dialer(r.PathValue("port")), DisableKeepAlives: true}, s.Config.ErrorLog
		s.mu.Unlock()
		r.URL.Path = "/"
		proxy.ServeHTTP(w, r)
	})
}

// PortURL returns where a machine's port is published.
func (s *Server) PortURL(name, port string) string {
	return s.URL + "/ports/" + name + "/" + port + "/"
}
