package review_test

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// A browser is one tab of a headless Chromium.
type browser struct {
	t   *testing.T
	tab context.Context

	requests testenv.Log // a line for each address that the tab asked for
	problems testenv.Log // exceptions, and breaches of the content security policy
}

func startBrowser(t *testing.T) *browser {
	t.Helper()
	testenv.Slow(t)
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(testenv.NeedProgram(t, "chromium")), chromedp.Env("HOME="+t.TempDir()), chromedp.StartTimeout(e2e.Timeout),
		chromedp.DisableGPU, chromedp.Flag("hide-scrollbars", true),
		// These keep the browser on loopback.
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost"))
	allocator, stop := chromedp.NewExecAllocator(context.Background(), options...)
	t.Cleanup(stop)
	b := &browser{t: t}
	b.tab, _ = chromedp.NewContext(allocator, chromedp.WithListener(b.record))
	// The first call starts the browser, which lives as long as that call's context.
	_, err := chromedp.Call(b.tab, emulation.SetFocusEmulationEnabled, emulation.SetFocusEmulationEnabledParams{Enabled: true})
	require.NoError(t, err)
	b.resize(1200, 760)
	return b
}

func (b *browser) record(event any) {
	switch event := event.(type) {
	case *network.EventRequestWillBeSent:
		fmt.Fprintln(&b.requests, event.Request.URL)
	case *runtime.EventExceptionThrown:
		fmt.Fprintln(&b.problems, &chromedp.ExceptionError{ExceptionDetails: event.ExceptionDetails})
	case *log.EventEntryAdded:
		if event.Entry.Source == log.EntrySourceSecurity {
			fmt.Fprintln(&b.problems, event.Entry.Text)
		}
	}
}

// run runs an action that must succeed.
func run[T any](b *browser, action chromedp.Action[T]) T {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.tab, e2e.Timeout)
	defer cancel()
	result, err := chromedp.Run(ctx, action)
	require.NoError(b.t, err)
	return result
}

func (b *browser) open(url string)            { run(b, chromedp.Navigate(url)) }
func (b *browser) resize(width, height int64) { run(b, chromedp.EmulateViewport(width, height)) }
func (b *browser) press(keys ...string)       { run(b, chromedp.KeyEvent(strings.Join(keys, ""))) }

// eval returns the value of an expression, as a string. Each %s in it is an argument, quoted.
func (b *browser) eval(expression string, arguments ...any) string {
	b.t.Helper()
	quoted := make([]any, len(arguments))
	for i, argument := range arguments {
		var err error
		quoted[i], err = json.Marshal(argument)
		require.NoError(b.t, err)
	}
	return run(b, chromedp.Evaluate[string]("String("+fmt.Sprintf(expression, quoted...)+")"))
}

// await is eval, repeated until the value is neither false nor undefined. Unlike chromedp.Poll, it goes on
// when the page navigates.
func (b *browser) await(expression string, arguments ...any) string {
	b.t.Helper()
	for deadline := time.Now().Add(e2e.Timeout); ; time.Sleep(25 * time.Millisecond) {
		if value := b.eval(expression, arguments...); value != "false" && value != "undefined" {
			return value
		}
		if time.Now().After(deadline) {
			b.t.Fatalf("never true: %s %q\nproblems: %s\nthe page says:\n%s", expression, arguments, &b.problems, b.eval("document.body.innerText"))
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
		b.mouse(chromedp.MousePressed, x, y)
		if b.eval(finder+`?.matches(":active")`, within+" button", label) == "true" {
			return func() { b.mouse(chromedp.MouseReleased, x, y) }
		}
		// The page moved after it was measured. Letting go elsewhere clicks nothing.
		b.mouse(chromedp.MouseReleased, 0, 0)
	}
	b.t.Fatalf("the mouse cannot reach %q in %s", label, within)
	return nil
}

func (b *browser) click(within, label string) {
	b.t.Helper()
	b.hold(within, label)()
}

func (b *browser) mouse(event input.DispatchMouseEventType, x, y float64) {
	run(b, chromedp.MouseEvent(event, x, y, chromedp.ButtonLeft, chromedp.ClickCount(1)))
}

func (b *browser) focused() string { return b.eval("document.activeElement.textContent") }

func (b *browser) screenshot(scheme string) []byte {
	_, err := chromedp.Call(b.tab, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	require.NoError(b.t, err)
	return run(b, chromedp.CaptureScreenshot())
}
