// Package vercel is the provider for Vercel Sandbox: see package hosted for what it guarantees.
//
// Each run of a machine is a session, which ends at a deadline that can be put off up to the limit of the account's
// plan. Vercel then keeps the files in a snapshot, from which the next session starts. Streams go to a public port.
package vercel

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/base64"
	"encoding/json"
	"io"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider/hosted"
	"sandbox-mcp/internal/support/errs"
)

// Vendor describes the service.
var Vendor = hosted.Vendor{
	Provider: config.ProviderVercel,
	Account: func(getenv func(string) string) hosted.Account {
		account := hosted.Account{
			Service: "Vercel", Address: cmp.Or(getenv("VERCEL_API_URL"), "https://vercel.com/api"),
			Remedy: "set VERCEL_TOKEN, VERCEL_TEAM_ID and VERCEL_PROJECT_ID, or a fresh VERCEL_OIDC_TOKEN",
		}
		var of owner
		if account.Token, of = credentials(getenv); of.Team == "" || of.Project == "" {
			account.Unusable = errs.Unavailable.Errorf("the token for Vercel comes with no team or no project; %s", account.Remedy)
		} else {
			account.Name = of.Team + "/" + of.Project
		}
		return account
	},
	Service: func(client *hosted.Client, getenv func(string) string) hosted.Service {
		_, of := credentials(getenv)
		return &service{client: client, owner: of}
	},
	MaxTags: 5,
}

// Kind is the vercel provider.
var Kind = Vendor.Kind()

// An owner is where the machines belong. The JSON names are those of an OIDC token's claims.
type owner struct {
	Team    string `json:"owner_id"`
	Project string `json:"project_id"`
}

// credentials prefers a whole set of variables to an OIDC token, which lasts only for hours.
func credentials(getenv func(string) string) (token string, of owner) {
	token, of = getenv("VERCEL_TOKEN"), owner{getenv("VERCEL_TEAM_ID"), getenv("VERCEL_PROJECT_ID")}
	oidc := getenv("VERCEL_OIDC_TOKEN")
	if oidc == "" || token != "" && of.Team != "" && of.Project != "" {
		return token, of
	}
	of = owner{}
	if parts := strings.Split(oidc, "."); len(parts) == 3 {
		claims, _ := base64.RawURLEncoding.DecodeString(parts[1]) // A damaged token names no owner.
		_ = json.Unmarshal(claims, &of)
	}
	return oidc, of
}

const (
	collection = "/v2/sandboxes"
	pageSize   = "50"

	memoryPerCPU = 2 * config.GiB
	minExtension = 30 * time.Second

	running = "running"
	denyAll = "deny-all"
)

type service struct {
	client *hosted.Client
	owner
}

// do adds the team, which every request must name.
func (s *service) do(ctx context.Context, request hosted.Request, result any) error {
	if request.Query == nil {
		request.Query = url.Values{}
	}
	request.Query.Set("teamId", s.Team)
	return s.client.Do(ctx, request, result)
}

type networkPolicy struct {
	Mode string `json:"mode"`
}

type sandbox struct {
	Name    string            `json:"name"`
	Status  string            `json:"status"`
	Tags    map[string]string `json:"tags"`
	Network networkPolicy     `json:"networkPolicy"`
}

func (s sandbox) summary() hosted.Summary {
	return hosted.Summary{Name: s.Name, Tags: s.Tags, On: s.Status == running}
}

type machine struct {
	*service
	atLimit bool // the session cannot be extended any more
	state
}

// A state is the API's answer about a machine. Times and lengths are in milliseconds.
type state struct {
	Sandbox sandbox `json:"sandbox"`
	Session struct {
		ID        string        `json:"id"`
		Status    string        `json:"status"`
		CreatedAt int64         `json:"createdAt"`
		StartedAt int64         `json:"startedAt"`
		Timeout   int64         `json:"timeout"`
		Network   networkPolicy `json:"networkPolicy"`
	} `json:"session"`
	Routes []struct {
		Port int    `json:"port"`
		URL  string `json:"url"`
	} `json:"routes"`
}

func (s *service) Create(ctx context.Context, order hosted.Order) error {
	body := struct {
		Project    string            `json:"projectId"`
		Name       string            `json:"name"`
		Tags       map[string]string `json:"tags"`
		Ports      []int             `json:"ports"`
		Timeout    int64             `json:"timeout"`
		Network    networkPolicy     `json:"networkPolicy"`
		Persistent bool              `json:"persistent"`
		Expiration int               `json:"snapshotExpiration"` // 0 is never
		Keep       struct {
			Count int `json:"count"`
		} `json:"keepLastSnapshots"`
		Resources struct {
			CPUs int `json:"vcpus"`
		} `json:"resources,omitzero"`
	}{
		Project: s.Project, Name: order.Name, Tags: order.Tags, Ports: []int{hosted.Port},
		Timeout: hosted.OffAfter.Milliseconds(), Network: networkPolicy{denyAll}, Persistent: true,
	}
	body.Keep.Count = 1
	body.Resources.CPUs = int(math.Ceil(max(order.Resources.CPUs, float64(order.Resources.Memory)/float64(memoryPerCPU))))
	if body.Resources.CPUs > 1 {
		body.Resources.CPUs += body.Resources.CPUs % 2 // Above one, Vercel has only even numbers.
	}
	return s.do(ctx, hosted.Request{Method: http.MethodPost, Path: "/v3/sandboxes", JSON: body, Once: true}, nil)
}

func (s *service) Find(ctx context.Context, name string) (hosted.Machine, error) {
	found := &machine{service: s, state: state{Sandbox: sandbox{Name: name}}}
	return found, found.refresh(ctx, false)
}

func (s *service) List(ctx context.Context) (all []hosted.Summary, _ error) {
	for query := (url.Values{"project": {s.Project}, "limit": {pageSize}}); ; {
		var page struct {
			Sandboxes  []sandbox `json:"sandboxes"`
			Pagination struct {
				Next string `json:"next"`
			} `json:"pagination"`
		}
		if err := s.do(ctx, hosted.Request{Method: http.MethodGet, Path: collection, Query: query}, &page); err != nil {
			return nil, err
		}
		for _, found := range page.Sandboxes {
			all = append(all, found.summary())
		}
		if page.Pagination.Next == "" {
			return all, nil
		}
		query.Set("cursor", page.Pagination.Next)
	}
}

func (m *machine) path() string { return collection + "/" + url.PathEscape(m.Sandbox.Name) }

func (m *machine) sessionPath(rest string) string {
	return collection + "/sessions/" + url.PathEscape(m.Session.ID) + rest
}

// refresh asks about the machine. With resume, it starts a session if there is none.
func (m *machine) refresh(ctx context.Context, resume bool) error {
	var now state
	query := url.Values{"projectId": {m.Project}, "resume": {strconv.FormatBool(resume)}}
	err := m.do(ctx, hosted.Request{Method: http.MethodGet, Path: m.path(), Query: query}, &now)
	switch status := hosted.Status(err); {
	case status == http.StatusNotFound:
		return errs.NotFound.Errorf("Vercel has no sandbox %s", m.Sandbox.Name)
	case status == http.StatusGone && resume:
		return errs.NotFound.Errorf("Vercel no longer has the files of the sandbox %s", m.Sandbox.Name)
	case err == nil:
		m.state = now
	}
	return err
}

func (m *machine) Summary() hosted.Summary { return m.Sandbox.summary() }

// settle waits until no change of state is under way.
func (m *machine) settle(ctx context.Context, what string) error {
	return m.client.Await(ctx, what, func() (bool, error) {
		if !slices.Contains([]string{"pending", "stopping", "snapshotting"}, m.Session.Status) {
			return true, nil
		}
		return false, m.refresh(ctx, false)
	})
}

func (m *machine) Start(ctx context.Context) error {
	if err := m.settle(ctx, "start"); err != nil || m.Session.Status == running {
		return err
	}
	if err := cmp.Or(m.refresh(ctx, true), m.settle(ctx, "start")); err != nil || m.Session.Status == running {
		return err
	}
	return errs.Unavailable.Errorf("the sandbox %s at Vercel did not start, and is %s; try again", m.Sandbox.Name, m.client.Quote(m.Session.Status))
}

func (m *machine) Stop(ctx context.Context) error {
	if err := m.settle(ctx, "stop"); err != nil || m.Session.Status != running {
		return err
	}
	refused := m.do(ctx, hosted.Request{Method: http.MethodPost, Path: m.sessionPath("/stop")}, nil)
	if err := cmp.Or(m.refresh(ctx, false), m.settle(ctx, "stop")); err != nil || m.Session.Status != running {
		return err // A refusal does not count if the session has ended all the same.
	}
	return cmp.Or(refused, errs.Unavailable.Errorf("the sandbox %s at Vercel did not stop; try again", m.Sandbox.Name))
}

// NetworkClosed goes by the session, whose policy can be changed apart from that of the machine.
func (m *machine) NetworkClosed(context.Context) (bool, error) {
	return cmp.Or(m.Session.Network.Mode, m.Sandbox.Network.Mode) == denyAll, nil
}

func (m *machine) Run(ctx context.Context, script string) (string, int, error) {
	body := struct {
		Command string   `json:"command"`
		Args    []string `json:"args"`
		Env     struct{} `json:"env"`
		Sudo    bool     `json:"sudo"`
		Wait    bool     `json:"wait"`
		Logs    bool     `json:"logs"`
	}{Command: "sh", Args: []string{"-c", script}, Wait: true, Logs: true}
	var lines []byte
	if err := m.do(ctx, hosted.Request{Method: http.MethodPost, Path: m.sessionPath("/cmd"), JSON: body}, &lines); err != nil {
		return "", 0, err
	}
	var output strings.Builder
	for line := range bytes.Lines(lines) {
		var event struct {
			Data    string `json:"data"`
			Command struct {
				ExitCode *int `json:"exitCode"`
			} `json:"command"`
		}
		if json.Unmarshal(line, &event) != nil { // The data of an error is no string.
			event.Data = string(line)
		}
		output.WriteString(event.Data)
		if event.Command.ExitCode != nil {
			return output.String(), *event.Command.ExitCode, nil
		}
	}
	return "", 0, errs.Unavailable.Errorf("the answer of Vercel ended before the command did: %s; try again", m.client.Quote(output.String()))
}

func (m *machine) Upload(ctx context.Context, path string, content []byte) error {
	// The API takes only a gzipped archive. Nothing here can fail, with a valid level and a buffer.
	var body bytes.Buffer
	zipper, _ := gzip.NewWriterLevel(&body, gzip.NoCompression)
	archive := tar.NewWriter(zipper)
	_ = archive.WriteHeader(&tar.Header{Name: strings.TrimPrefix(path, "/"), Mode: 0o644, Size: int64(len(content)), ModTime: time.Now()})
	_, _ = archive.Write(content)
	_, _ = archive.Close(), zipper.Close()
	return m.do(ctx, hosted.Request{
		Method: http.MethodPost, Path: m.sessionPath("/fs/write"), Header: http.Header{"Content-Type": {"application/gzip"}, "X-Cwd": {"/"}}, Body: body.Bytes(),
	}, nil)
}

func (m *machine) Dial(ctx context.Context) (io.ReadWriteCloser, error) {
	for _, route := range m.Routes {
		if route.Port == hosted.Port {
			return m.client.DialPort(ctx, m, route.URL, http.Header{})
		}
	}
	return nil, errs.Unavailable.Errorf("the sandbox %s at Vercel no longer publishes port %d; add it there again", m.Sandbox.Name, hosted.Port)
}

// KeepOn extends the session. Vercel does not say what the plan allows, and refuses an extension beyond it, so each
// refusal halves what is asked for.
func (m *machine) KeepOn(ctx context.Context, length time.Duration) error {
	const longestPlan = 24 * time.Hour
	until := time.Now().Add(min(length, longestPlan))
	for most := longestPlan; !m.atLimit; m.atLimit = most < minExtension {
		deadline := time.UnixMilli(cmp.Or(m.Session.StartedAt, m.Session.CreatedAt) + m.Session.Timeout)
		extension := min(until.Sub(deadline), most)
		if extension < minExtension {
			return nil
		}
		body := struct {
			Duration int64 `json:"duration"`
		}{extension.Milliseconds()}
		err := m.do(ctx, hosted.Request{Method: http.MethodPost, Path: m.sessionPath("/extend-timeout"), JSON: body, Once: true}, &m.state)
		if err != nil && hosted.Status(err) != http.StatusBadRequest {
			return err
		}
		most = extension / 2
		if err == nil && until.Sub(deadline) == extension {
			return nil
		}
	}
	return nil
}

func (m *machine) Delete(ctx context.Context) error {
	query := url.Values{"projectId": {m.Project}, "deleteOrphanSnapshots": {"true"}}
	err := m.do(ctx, hosted.Request{Method: http.MethodDelete, Path: m.path(), Query: query}, nil)
	if hosted.Status(err) == http.StatusNotFound {
		return nil
	}
	return err
}
