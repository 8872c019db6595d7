package review_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// A browser is one tab of a headless Chromium, driven over the DevTools pipe.
type browser struct {
	t        *testing.T
	commands *os.File
	answers  *os.File
	reader   *bufio.Reader
	session  string
	lastID   int

	requests []string // every address that the tab asked for
	problems []string // exceptions, and breaches of the content security policy
}

type params map[string]any

func startBrowser(t *testing.T) *browser {
	t.Helper()
	home := t.TempDir()
	chromium := exec.Command(testenv.NeedProgram(t, "chromium"),
		"--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
		"--disable-background-networking", "--disable-component-update", "--disable-extensions", "--hide-scrollbars",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost", "--no-proxy-server", "--user-data-dir="+filepath.Join(home, "profile"))
	if os.Geteuid() == 0 {
		chromium.Args = append(chromium.Args, "--no-sandbox") // it does not start as root otherwise
	}
	theirIn, commands, err := os.Pipe()
	require.NoError(t, err)
	defer theirIn.Close()
	answers, theirOut, err := os.Pipe()
	require.NoError(t, err)
	defer theirOut.Close()
	chromium.ExtraFiles, chromium.Env = []*os.File{theirIn, theirOut}, append(os.Environ(), "HOME="+home)
	chromium.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	// With a pipe, Wait lasts until each of its processes has ended, and so none writes to home as that is removed.
	chromium.Stderr, chromium.WaitDelay = io.Discard, e2e.Timeout
	require.NoError(t, chromium.Start())
	t.Cleanup(func() {
		_ = syscall.Kill(-chromium.Process.Pid, syscall.SIGKILL)
		_, _, _ = chromium.Wait(), commands.Close(), answers.Close()
	})

	b := &browser{t: t, commands: commands, answers: answers, reader: bufio.NewReader(answers)}
	var tab struct{ TargetID, SessionID string }
	b.send("Target.createTarget", params{"url": "about:blank"}, &tab)
	b.send("Target.attachToTarget", params{"targetId": tab.TargetID, "flatten": true}, &tab)
	b.session = tab.SessionID
	for _, domain := range []string{"Runtime", "Log", "Network"} {
		b.send(domain+".enable", params{}, nil)
	}
	b.send("Emulation.setFocusEmulationEnabled", params{"enabled": true}, nil)
	b.resize(1200, 760)
	return b
}

// send makes a call, and notes the events that come before its answer.
func (b *browser) send(method string, arguments params, result any) {
	b.t.Helper()
	b.lastID++
	call := params{"id": b.lastID, "method": method, "params": arguments}
	if b.session != "" {
		call["sessionId"] = b.session
	}
	encoded, err := json.Marshal(call)
	require.NoError(b.t, err)
	_, err = b.commands.Write(append(encoded, 0))
	require.NoError(b.t, err)
	require.NoError(b.t, b.answers.SetReadDeadline(time.Now().Add(e2e.Timeout)))
	for {
		line, err := b.reader.ReadBytes(0)
		require.NoError(b.t, err, method)
		var message struct {
			ID                    int
			Method                string
			Params, Result, Error json.RawMessage
		}
		require.NoError(b.t, json.Unmarshal(line[:len(line)-1], &message))
		if message.ID != b.lastID {
			b.note(message.Method, message.Params)
			continue
		}
		require.Empty(b.t, string(message.Error), method)
		if result != nil {
			require.NoError(b.t, json.Unmarshal(message.Result, result))
		}
		return
	}
}

func (b *browser) note(event string, details json.RawMessage) {
	var about struct {
		Request struct{ URL string }
		Entry   struct{ Source string }
	}
	require.NoError(b.t, json.Unmarshal(details, &about))
	switch {
	case event == "Network.requestWillBeSent":
		b.requests = append(b.requests, about.Request.URL)
	case event == "Runtime.exceptionThrown", about.Entry.Source == "security":
		b.problems = append(b.problems, string(details))
	}
}

func (b *browser) open(url string) { b.send("Page.navigate", params{"url": url}, nil) }

func (b *browser) resize(width, height int) {
	b.send("Emulation.setDeviceMetricsOverride", params{"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false}, nil)
}

// eval returns the value of an expression, as a string. Each %s in it is an argument, quoted.
func (b *browser) eval(expression string, arguments ...any) string {
	b.t.Helper()
	for i, argument := range arguments {
		quoted, err := json.Marshal(argument)
		require.NoError(b.t, err)
		arguments[i] = quoted
	}
	var answer struct {
		Result           struct{ Value string }
		ExceptionDetails json.RawMessage
	}
	b.send("Runtime.evaluate", params{"expression": "String(" + fmt.Sprintf(expression, arguments...) + ")"}, &answer)
	require.Empty(b.t, string(answer.ExceptionDetails))
	return answer.Result.Value
}

func (b *browser) await(expression string, arguments ...any) string {
	b.t.Helper()
	const limit, step = 30 * time.Second, 25 * time.Millisecond
	for deadline := time.Now().Add(limit); ; time.Sleep(step) {
		if value := b.eval(expression, append([]any{}, arguments...)...); value != "false" && value != "undefined" {
			return value
		}
		if time.Now().After(deadline) {
			b.t.Fatalf("never true: %s %q\nproblems: %v\nthe page says:\n%s", expression, arguments, b.problems, b.eval("document.body.innerText"))
		}
	}
}

const finder = `[...document.querySelectorAll(%s)].find(e => e.checkVisibility() && e.textContent.includes(%s))`

// see waits for a visible element that holds some text.
func (b *browser) see(selector, text string) {
	b.t.Helper()
	b.await(finder, selector, text)
}

// hold waits for a button that takes clicks, and presses the mouse on its middle.
func (b *browser) hold(within, label string) (release func()) {
	b.t.Helper()
	const middle = `(e => {
		if (!e || e.closest(".busy, .settling")) return;
		e.scrollIntoView({block: "nearest"});
		const box = e.getBoundingClientRect();
		return [box.x + box.width / 2, box.y + box.height / 2];
	})(` + finder + `)`
	for range 10 {
		var x, y float64
		_, err := fmt.Sscan(strings.ReplaceAll(b.await(middle, within+" button", label), ",", " "), &x, &y)
		require.NoError(b.t, err)
		b.mouse("mousePressed", x, y)
		if b.eval(finder+`?.matches(":active")`, within+" button", label) == "true" {
			return func() { b.mouse("mouseReleased", x, y) }
		}
		// The page moved after it was measured. Letting go elsewhere clicks nothing.
		b.mouse("mouseReleased", 0, 0)
	}
	b.t.Fatalf("the mouse cannot reach %q in %s", label, within)
	return nil
}

func (b *browser) click(within, label string) {
	b.t.Helper()
	b.hold(within, label)()
}

func (b *browser) mouse(event string, x, y float64) {
	b.send("Input.dispatchMouseEvent", params{"type": event, "x": x, "y": y, "button": "left", "clickCount": 1}, nil)
}

func (b *browser) press(keys ...string) {
	codes := map[string]int{"Tab": 9, "Enter": 13, "Escape": 27, "Home": 36, "ArrowUp": 38, "ArrowDown": 40}
	for _, key := range keys {
		down := params{"type": "keyDown", "key": key, "windowsVirtualKeyCode": codes[key]}
		if key == "Enter" {
			down["text"] = "\r"
		}
		b.send("Input.dispatchKeyEvent", down, nil)
		b.send("Input.dispatchKeyEvent", params{"type": "keyUp", "key": key, "windowsVirtualKeyCode": codes[key]}, nil)
	}
}

func (b *browser) focused() string { return b.eval("document.activeElement.textContent") }

func (b *browser) screenshot(scheme string) []byte {
	b.send("Emulation.setEmulatedMedia", params{"features": []params{{"name": "prefers-color-scheme", "value": scheme}}}, nil)
	var shot struct{ Data []byte }
	b.send("Page.captureScreenshot", params{}, &shot)
	return shot.Data
}
