// Package daytona is the provider for Daytona's first API: see package hosted for what it guarantees.
//
// Daytona stops a machine that has had no activity for its auto-stop interval, and archives it later. It is never told
// to delete one by itself. Streams go to a port, through Daytona's preview proxy.
package daytona

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider/hosted"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// Vendor describes the service.
var Vendor = hosted.Vendor{
	Provider: config.ProviderDaytona,
	Account: func(getenv func(string) string) hosted.Account {
		return hosted.Account{
			Service: "Daytona", Address: cmp.Or(getenv("DAYTONA_API_URL"), "https://app.daytona.io/api"),
			Token: getenv("DAYTONA_API_KEY"), Remedy: "set DAYTONA_API_KEY to a key that may create and delete sandboxes",
		}
	},
	Service: func(client *hosted.Client, getenv func(string) string) hosted.Service {
		return service{client: client, target: getenv("DAYTONA_TARGET")}
	},
	RunsImage: true,
}

// Kind is the daytona provider.
var Kind = Vendor.Kind()

const (
	collection = "/sandbox"
	pageSize   = "100"
	runSeconds = 120

	// ownLabel lets the service leave other programs' machines out of a list.
	ownLabel = "sandbox-mcp"
)

// The states that a machine stays in until it is told otherwise. Every other leads to one of them.
var (
	restingStates = []string{"stopped", "archived", "paused"}
	failedStates  = []string{"error", "build_failed"}
)

const started = "started"

type service struct {
	client *hosted.Client
	target string // the region; "" is the organisation's default
}

type machine struct {
	client *hosted.Client

	ID            string            `json:"id"`
	Name          string            `json:"name"`
	Labels        map[string]string `json:"labels"`
	State         string            `json:"state"`
	DesiredState  string            `json:"desiredState"`
	ErrorReason   string            `json:"errorReason"`
	BlocksNetwork bool              `json:"networkBlockAll"`
	Networks      string            `json:"networkAllowList"`
	Domains       string            `json:"domainAllowList"`
	AutoStop      int               `json:"autoStopInterval"`
	Toolbox       string            `json:"toolboxProxyUrl"`
}

// minutes returns an auto-stop interval, in which 0 means never.
func minutes(length time.Duration) int {
	if length == hosted.Forever {
		return 0
	}
	return int(math.Ceil(length.Minutes()))
}

func (s service) Create(ctx context.Context, order hosted.Order) error {
	type build struct {
		Dockerfile string `json:"dockerfileContent"`
	}
	body := struct {
		Name          string            `json:"name"`
		Labels        map[string]string `json:"labels"`
		Target        string            `json:"target,omitempty"`
		Build         build             `json:"buildInfo"`
		CPUs          int               `json:"cpu,omitempty"`
		Memory        int               `json:"memory,omitempty"` // in GiB
		Public        bool              `json:"public"`
		BlocksNetwork bool              `json:"networkBlockAll"`
		AutoStop      int               `json:"autoStopInterval"`
		AutoDelete    int               `json:"autoDeleteInterval"`
	}{
		Name: order.Name, Labels: order.Tags, Target: s.target, BlocksNetwork: true, AutoStop: minutes(hosted.OffAfter), AutoDelete: -1,
		CPUs: int(math.Ceil(order.Resources.CPUs)), Memory: int(math.Ceil(float64(order.Resources.Memory) / float64(config.GiB))),
	}
	body.Labels[ownLabel] = "true"
	body.Build.Dockerfile = "FROM " + order.Image + "\n"
	return s.client.Do(ctx, hosted.Request{Method: http.MethodPost, Path: collection, JSON: body, Once: true}, nil)
}

func (s service) Find(ctx context.Context, name string) (hosted.Machine, error) {
	found := &machine{client: s.client, ID: name} // The API takes a name in place of an id.
	return found, found.refresh(ctx)
}

func (s service) List(ctx context.Context) (all []hosted.Summary, _ error) {
	for query := (url.Values{"limit": {pageSize}, "labels": {`{"` + ownLabel + `":"true"}`}}); ; {
		var page struct {
			Items []machine `json:"items"`
			Next  string    `json:"nextCursor"`
		}
		if err := s.client.Do(ctx, hosted.Request{Method: http.MethodGet, Path: collection, Query: query}, &page); err != nil {
			return nil, err
		}
		for _, m := range page.Items {
			if !m.deleted() {
				all = append(all, m.Summary())
			}
		}
		if page.Next == "" {
			return all, nil
		}
		query.Set("cursor", page.Next)
	}
}

func (m *machine) path(rest string) string { return collection + "/" + url.PathEscape(m.ID) + rest }

func (m *machine) post(ctx context.Context, rest string) error {
	return m.client.Do(ctx, hosted.Request{Method: http.MethodPost, Path: m.path(rest)}, nil)
}

func (m *machine) deleted() bool { return m.DesiredState == "destroyed" || m.State == "destroyed" }

func (m *machine) refresh(ctx context.Context) error {
	err := m.client.Do(ctx, hosted.Request{Method: http.MethodGet, Path: m.path("")}, m)
	if hosted.Status(err) == http.StatusNotFound || err == nil && m.deleted() {
		return errs.NotFound.Errorf("Daytona has no sandbox %s", cmp.Or(m.Name, m.ID))
	}
	return err
}

func (m *machine) Summary() hosted.Summary {
	return hosted.Summary{Name: m.Name, Tags: m.Labels, On: m.State == started}
}

// settle waits until no change of state is under way, since Daytona refuses another meanwhile.
func (m *machine) settle(ctx context.Context, what string) error {
	return m.client.Await(ctx, what, func() (bool, error) {
		atRest := m.State == started && m.DesiredState == started || slices.Contains(restingStates, m.State) && m.DesiredState != started
		if atRest || slices.Contains(failedStates, m.State) {
			return true, nil
		}
		return false, m.refresh(ctx)
	})
}

// change asks for a start or a stop, and waits for it. A refusal does not count if the machine gets there all the
// same, as when another process asked first.
func (m *machine) change(ctx context.Context, verb string, arrived func() bool) error {
	if err := m.settle(ctx, verb); err != nil || arrived() {
		return err
	}
	var refused error
	if !slices.Contains(failedStates, m.State) {
		refused = m.post(ctx, "/"+verb)
		if err := cmp.Or(m.refresh(ctx), m.settle(ctx, verb)); err != nil || arrived() {
			return err
		}
	}
	return cmp.Or(refused, errs.Unavailable.Errorf("the sandbox %s at Daytona did not %s, and is in the state %s: %s; check image, or recover it in Daytona's dashboard",
		m.Name, verb, m.State, m.client.Quote(m.ErrorReason)))
}

func (m *machine) Start(ctx context.Context) error {
	return m.change(ctx, "start", func() bool { return m.State == started })
}

func (m *machine) Stop(ctx context.Context) error {
	return m.change(ctx, "stop", func() bool { return m.State != started })
}

func (m *machine) NetworkClosed(context.Context) (bool, error) {
	return m.BlocksNetwork && m.Networks == "" && m.Domains == "", nil
}

func (m *machine) toolbox(rest string) string {
	return strings.TrimRight(m.Toolbox, "/") + "/" + url.PathEscape(m.ID) + rest
}

func (m *machine) Run(ctx context.Context, script string) (string, int, error) {
	body := struct {
		Command string `json:"command"`
		Timeout int    `json:"timeout"`
	}{text.Join([]string{"sh", "-c", script}), runSeconds}
	var result struct {
		ExitCode int    `json:"exitCode"`
		Output   string `json:"result"`
	}
	err := m.client.Do(ctx, hosted.Request{Method: http.MethodPost, Path: m.toolbox("/process/execute"), JSON: body}, &result)
	return result.Output, result.ExitCode, err
}

func (m *machine) Upload(ctx context.Context, path string, content []byte) error {
	return m.client.Do(ctx, hosted.Request{
		Method: http.MethodPost, Path: m.toolbox("/files/upload-v2"), Query: url.Values{"path": {path}},
		Header: http.Header{"Content-Type": {"application/octet-stream"}}, Body: content,
	}, nil)
}

func (m *machine) Dial(ctx context.Context) (io.ReadWriteCloser, error) {
	// Each start of the machine changes the preview's token.
	var preview struct {
		URL   string `json:"url"`
		Token string `json:"token"`
	}
	if err := m.client.Do(ctx, hosted.Request{Method: http.MethodGet, Path: m.path(fmt.Sprintf("/ports/%d/preview-url", hosted.Port))}, &preview); err != nil {
		return nil, err
	}
	return m.client.DialPort(ctx, m, preview.URL, http.Header{"X-Daytona-Preview-Token": {preview.Token}})
}

// KeepOn reports activity, since Daytona need not count an open stream as such.
func (m *machine) KeepOn(ctx context.Context, length time.Duration) error {
	if interval := minutes(length); interval != m.AutoStop {
		if err := m.post(ctx, fmt.Sprint("/autostop/", interval)); err != nil {
			return err
		}
		m.AutoStop = interval
	}
	return m.post(ctx, "/last-activity")
}

func (m *machine) Delete(ctx context.Context) error {
	request := hosted.Request{Method: http.MethodDelete, Path: m.path("")}
	err := m.client.Do(ctx, request, nil)
	if status := hosted.Status(err); status == http.StatusConflict || status == http.StatusBadRequest {
		if err = cmp.Or(m.refresh(ctx), m.settle(ctx, "come to rest")); err == nil {
			err = m.client.Do(ctx, request, nil)
		}
	}
	if hosted.Status(err) == http.StatusNotFound || errors.Is(err, errs.NotFound) {
		return nil
	}
	return err
}
