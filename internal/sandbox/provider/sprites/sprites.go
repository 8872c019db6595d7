// Package sprites is the provider for Fly's Sprites: see package hosted for what it guarantees.
//
// A sprite has no call that starts or stops it. It wakes when it is used, and sleeps half a minute after its last
// command. Each stream is a command, so no port is opened.
package sprites

import (
	"cmp"
	"context"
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
	"sandbox-mcp/internal/sandbox/provider/remote"
	"sandbox-mcp/internal/support/errs"
)

// Vendor describes the service.
var Vendor = hosted.Vendor{
	Provider: config.ProviderSprites,
	Account: func(getenv func(string) string) hosted.Account {
		return hosted.Account{
			Service: "Sprites", Address: cmp.Or(getenv("SPRITES_API_URL"), "https://api.sprites.dev"),
			Token: cmp.Or(getenv("SPRITES_TOKEN"), getenv("SPRITE_TOKEN")), Remedy: "set SPRITES_TOKEN to a token of your organisation",
		}
	},
	Service: func(client *hosted.Client, _ func(string) string) hosted.Service { return service{client} },
	Hidden:  []string{"/.sprite/api.sock"}, // Through it, a command could start a service outside its sandbox.
}

// Kind is the sprites provider.
var Kind = Vendor.Kind()

const (
	collection = "/v1/sprites"
	pageSize   = "50"

	// stoppedLabel marks a sprite whose sandbox was stopped, since the sprite itself stays awake a little longer.
	stoppedLabel = "sandbox-mcp.stopped"

	// awakeScript prints now and then, which counts as activity, for some seconds or until awakeFile no longer names it.
	awakeScript = `echo $$ >` + awakeFile + `; left=%.0f; while echo && test $left -gt 0 && test "$(cat ` + awakeFile + `)" = $$; do sleep 10; left=$((left-10)); done`
	awakeFile   = `"$HOME/` + hosted.Folder + `/awake"`
)

type service struct{ client *hosted.Client }

type sprite struct {
	client   *hosted.Client
	released bool // no command keeps it awake

	Name   string   `json:"name"`
	Status string   `json:"status"` // running, warm (its processes are frozen) or cold
	Labels []string `json:"labels"`
}

type policy struct {
	Rules []rule `json:"rules"`
}

type rule struct {
	Domain string `json:"domain"`
	Action string `json:"action"`
}

var denyAll = []rule{{Domain: "*", Action: "deny"}}

func (s service) Create(ctx context.Context, order hosted.Order) error {
	var body struct {
		Name   string   `json:"name"`
		Labels []string `json:"labels"`
		Config struct {
			Memory int64 `json:"ram_mb,omitempty"`
			CPUs   int   `json:"cpus,omitempty"`
		} `json:"config,omitzero"`
	}
	body.Name, body.Config.Memory, body.Config.CPUs = order.Name, order.Resources.Memory>>20, int(math.Ceil(order.Resources.CPUs))
	for name, value := range order.Tags {
		body.Labels = append(body.Labels, name+"="+value)
	}
	if err := s.client.Do(ctx, hosted.Request{Method: http.MethodPost, Path: collection, JSON: body, Once: true}, nil); err != nil {
		return err
	}
	made := sprite{Name: order.Name}
	return s.client.Do(ctx, hosted.Request{Method: http.MethodPost, Path: made.path("/policy/network"), JSON: policy{denyAll}}, nil)
}

func (s service) Find(ctx context.Context, name string) (hosted.Machine, error) {
	found := &sprite{client: s.client, Name: name}
	err := s.client.Do(ctx, hosted.Request{Method: http.MethodGet, Path: found.path("")}, found)
	if hosted.Status(err) == http.StatusNotFound {
		return nil, errs.NotFound.Errorf("there is no sprite %s", name)
	}
	return found, err
}

func (s service) List(ctx context.Context) (all []hosted.Summary, _ error) {
	for query := (url.Values{"max_results": {pageSize}}); ; {
		var page struct {
			Sprites []sprite `json:"sprites"`
			More    bool     `json:"has_more"`
			Next    string   `json:"next_continuation_token"`
		}
		if err := s.client.Do(ctx, hosted.Request{Method: http.MethodGet, Path: collection, Query: query}, &page); err != nil {
			return nil, err
		}
		for _, found := range page.Sprites {
			all = append(all, found.Summary())
		}
		if !page.More || page.Next == "" {
			return all, nil
		}
		query.Set("continuation_token", page.Next)
	}
}

func (s *sprite) path(rest string) string { return collection + "/" + url.PathEscape(s.Name) + rest }

func (s *sprite) Summary() hosted.Summary {
	tags := map[string]string{}
	for _, label := range s.Labels {
		name, value, _ := strings.Cut(label, "=")
		tags[name] = value
	}
	_, stopped := tags[stoppedLabel]
	return hosted.Summary{Name: s.Name, Tags: tags, On: s.Status == "running" && !stopped, Paused: s.Status == "warm" && !stopped}
}

func (s *sprite) Start(ctx context.Context) error { return s.markStopped(ctx, false) }

func (s *sprite) Stop(ctx context.Context) error {
	if s.Status != "cold" {
		session, err := s.client.Ask(ctx, s, remote.Request{Verb: remote.Stop, ID: s.Name})
		if err != nil {
			return err
		}
		_ = session.Close() // It has answered.
		if err := s.release(ctx); err != nil {
			return err
		}
	}
	return s.markStopped(ctx, true)
}

func (s *sprite) markStopped(ctx context.Context, stopped bool) error {
	if slices.Contains(s.Labels, stoppedLabel) == stopped {
		return nil
	}
	s.Labels = slices.DeleteFunc(s.Labels, func(label string) bool { return label == stoppedLabel })
	if stopped {
		s.Labels = append(s.Labels, stoppedLabel)
	}
	body := struct {
		Labels []string `json:"labels"`
	}{s.Labels}
	return s.client.Do(ctx, hosted.Request{Method: http.MethodPut, Path: s.path(""), JSON: body}, nil)
}

func (s *sprite) NetworkClosed(ctx context.Context) (bool, error) {
	var inForce policy
	err := s.client.Do(ctx, hosted.Request{Method: http.MethodGet, Path: s.path("/policy/network")}, &inForce)
	return slices.Equal(inForce.Rules, denyAll), err
}

func (s *sprite) Upload(ctx context.Context, path string, content []byte) error {
	return s.client.Do(ctx, hosted.Request{
		Method: http.MethodPut, Path: s.path("/fs/write"), Query: url.Values{"path": {path}, "workingDir": {"/"}, "mode": {"0644"}},
		Header: http.Header{"Content-Type": {"application/octet-stream"}}, Body: content,
	}, nil)
}

func (s *sprite) Run(ctx context.Context, script string) (string, int, error) {
	c, err := s.exec(ctx, script, 0)
	if err != nil {
		return "", 0, err
	}
	defer c.Close()
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	output, err := io.ReadAll(io.LimitReader(c, maxOutput))
	if !c.exited {
		return "", 0, errs.Unavailable.Errorf("the connection to the sprite %s ended before its command: %w", s.Name, cmp.Or(ctx.Err(), err, io.ErrUnexpectedEOF))
	}
	return string(output) + string(c.stderr), c.exitCode, nil
}

func (s *sprite) Dial(ctx context.Context) (io.ReadWriteCloser, error) {
	c, err := s.exec(ctx, hosted.StdioScript, 0)
	if err != nil {
		return nil, err
	}
	return c, nil
}

// KeepOn leaves a command running for a sandbox that lingers. Any other has its stream to keep the sprite awake,
// and a sleeping sprite wakes quickly, but it may have lingered under an earlier configuration.
func (s *sprite) KeepOn(ctx context.Context, length time.Duration) error {
	if length <= hosted.OffAfter {
		return s.release(ctx)
	}
	s.released = false
	c, err := s.exec(ctx, fmt.Sprintf(awakeScript, length.Seconds()), length)
	if err != nil {
		return err
	}
	defer c.Close()
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	if _, err := c.Read(make([]byte, 1)); err != nil {
		return errs.Unavailable.Errorf("cannot keep the sprite %s awake: %w", s.Name, err)
	}
	return nil
}

// release ends the command that [sprite.KeepOn] left running in any process.
func (s *sprite) release(ctx context.Context) (err error) {
	if !s.released {
		err = s.client.RunOn(ctx, s, "let the sprite sleep", "rm -f "+awakeFile)
		s.released = err == nil
	}
	return err
}

// exec starts a script. If outlive is not 0, the script may go on for that long after its connection.
func (s *sprite) exec(ctx context.Context, script string, outlive time.Duration) (*command, error) {
	query := url.Values{"path": {"sh"}, "cmd": {"sh", "-c", script}, "stdin": {"true"}}
	if outlive > 0 {
		query.Set("max_run_after_disconnect", fmt.Sprintf("%.0fs", outlive.Seconds()))
	}
	socket, err := s.client.OpenSocket(ctx, hosted.Request{Path: s.path("/exec"), Query: query})
	if err != nil {
		return nil, err
	}
	socket.SetReadLimit(maxMessage)
	return &command{client: s.client, socket: socket}, nil
}

func (s *sprite) Delete(ctx context.Context) error {
	err := s.client.Do(ctx, hosted.Request{Method: http.MethodDelete, Path: s.path("")}, nil)
	if hosted.Status(err) == http.StatusNotFound {
		return nil
	}
	return err
}
