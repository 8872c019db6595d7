package review_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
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

// chromium is the one process that all the tests share. The first to need it starts it.
var chromium struct {
	start sync.Once
	root  context.Context
	err   error
	home  string
	stop  context.CancelFunc
}

func TestMain(m *testing.M) {
	m.Run()
	if chromium.stop != nil {
		chromium.stop()
		_ = os.RemoveAll(chromium.home)
	}
}

func startChromium(program string) {
	if chromium.home, chromium.err = os.MkdirTemp("", "chromium-"); chromium.err != nil {
		return
	}
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(program), chromedp.Env("HOME="+chromium.home), chromedp.StartTimeout(e2e.Timeout),
		chromedp.DisableGPU, chromedp.Flag("hide-scrollbars", true), chromedp.Flag("disable-smooth-scrolling", true),
		// Parts of the window that nobody sees, each of which costs a process
		chromedp.Flag("disable-features", "Translate,InitialWebUI,PreloadTopChromeWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess"),
		// These keep the browser on loopback.
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost"))
	allocator, stop := chromedp.NewExecAllocator(context.Background(), options...)
	chromium.stop = stop
	chromium.root, _ = chromedp.NewContext(allocator)
	// The first call starts the browser, which lives as long as that call's context.
	_, chromium.err = chromedp.Run(chromium.root, chromedp.Evaluate[bool]("true"))
}

// startBrowser opens a tab.
func startBrowser(t *testing.T) *browser {
	t.Helper()
	testenv.Slow(t)
	program := testenv.NeedProgram(t, "chromium")
	chromium.start.Do(func() { startChromium(program) })
	require.NoError(t, chromium.err)
	b := &browser{t: t}
	tab, closeTab := chromedp.NewContext(chromium.root, chromedp.WithNewWindow(false), chromedp.WithListener(b.record))
	b.tab = tab
	t.Cleanup(closeTab)
	send(b, emulation.SetFocusEmulationEnabled, emulation.SetFocusEmulationEnabledParams{Enabled: true})
	b.resize(1200, 760)
	return b
}

// send sends a command of the DevTools protocol that must succeed.
func send[P, R any](b *browser, command cdp.Command[P, R], params P) R {
	b.t.Helper()
	result, err := chromedp.Call(b.tab, command, params)
	require.NoError(b.t, err)
	return result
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

// script returns an expression in which each %s is an argument, quoted.
func (b *browser) script(expression string, arguments []any) string {
	b.t.Helper()
	quoted := make([]any, len(arguments))
	for i, argument := range arguments {
		var err error
		quoted[i], err = json.Marshal(argument)
		require.NoError(b.t, err)
	}
	return fmt.Sprintf(expression, quoted...)
}

// eval returns the value of a script, or of its promise, as a string.
func (b *browser) eval(expression string, arguments ...any) string {
	b.t.Helper()
	return run(b, chromedp.Evaluate[string]("Promise.resolve("+b.script(expression, arguments)+").then(String)", chromedp.EvalAwaitPromise))
}

// count returns how many elements match a selector.
func (b *browser) count(selector string) int {
	b.t.Helper()
	n, err := strconv.Atoi(b.eval("document.querySelectorAll(%s).length", selector))
	require.NoError(b.t, err)
	return n
}

// texts returns the text of each element that matches a selector, with a bar between them.
func (b *browser) texts(selector string) string {
	b.t.Helper()
	return b.eval(`[...document.querySelectorAll(%s)].map(e => e.textContent).join("|")`, selector)
}

// await is eval, repeated until the value is neither false nor undefined. Unlike chromedp.Poll, it goes on
// when the page navigates.
func (b *browser) await(expression string, arguments ...any) string {
	b.t.Helper()
	poll := chromedp.Evaluate[string](`(async () => {
		for (;; await new Promise(resolve => setTimeout(resolve, 30))) {
			const value = `+b.script(expression, arguments)+`;
			if (value !== false && value !== undefined) return String(value);
		}
	})()`, chromedp.EvalAwaitPromise)
	ctx, cancel := context.WithTimeout(b.tab, e2e.Timeout)
	defer cancel()
	for {
		value, err := chromedp.Run(ctx, poll)
		if err == nil {
			return value
		}
		if _, threw := errors.AsType[*chromedp.ExceptionError](err); threw || ctx.Err() != nil {
			b.t.Fatalf("never true: %s %q: %v\nproblems: %s\nthe page says:\n%s", expression, arguments, err, &b.problems, b.eval("document.body.innerText"))
		}
	}
}

const finder = `[...document.querySelectorAll(%s)].find(e => e.checkVisibility() && e.textContent.includes(%s))`

// see waits for a visible element that holds some text.
func (b *browser) see(selector, text string) {
	b.t.Helper()
	b.await(finder, selector, text)
}

// gone waits until no visible element holds some text.
func (b *browser) gone(selector, text string) {
	b.t.Helper()
	b.await("!"+finder, selector, text)
}

// onScreen waits for an element that holds some text, and that is neither scrolled away nor covered.
func (b *browser) onScreen(selector, text string) {
	b.t.Helper()
	b.await(`[...document.querySelectorAll(%s)].some(e => {
		const box = e.getBoundingClientRect();
		return e.textContent.includes(%s) && e.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
	})`, selector, text)
}

// tabTo presses Tab until a control with some text has the focus.
func (b *browser) tabTo(label string) {
	b.t.Helper()
	for range 12 {
		if b.press(kb.Tab); strings.HasPrefix(b.focused(), label) {
			return
		}
	}
	b.t.Fatalf("Tab does not reach %q", label)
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
	send(b, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	return run(b, chromedp.CaptureScreenshot())
}
