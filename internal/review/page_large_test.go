package review_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/heapprofiler"
	"github.com/chromedp/cdproto/memory"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"

	"sandbox-mcp/test/testenv"
)

// These are the scripts of a reader. drawn waits until all that is near the screen has its lines.
const (
	drawn = `(async () => {
		document.getElementById("changes").dispatchEvent(new Event("scroll")); // To wait for the real one would cost a painted frame.
		while (document.querySelector(".block:empty, .outdated")) await new Promise(requestAnimationFrame);
	})()`

	// readAll scrolls to the end, and counts the different lines that it met with the right text and number.
	readAll = `(async () => {
		const changes = document.getElementById("changes"), met = new Set();
		for (let last = -1; changes.scrollTop > last; changes.scrollTop += 3 * changes.clientHeight) {
			await ` + drawn + `;
			last = changes.scrollTop;
			for (const line of document.querySelectorAll(".line")) {
				const word = line.matches(".plus") ? "new" : "old";
				if (line.textContent === word + " " + line.querySelector("[data-line]").dataset.line) met.add(line.textContent);
			}
		}
		return met.size;
	})()`

	// skim stops at evenly spaced places, and returns the most elements that the page ever had.
	skim = `(async (stops) => {
		const changes = document.getElementById("changes");
		let most = 0;
		for (let i = 0; i <= stops; i++) {
			changes.scrollTop = (changes.scrollHeight - 2 * changes.clientHeight) * i / stops;
			await ` + drawn + `;
			most = Math.max(most, document.querySelectorAll("*").length);
		}
		return most;
	})(%s)`

	// place says what is at one point of the diff, and exactly where.
	place = `(line => line && line.textContent + " at " + line.getBoundingClientRect().top || false)(document.elementFromPoint(600, 300).closest(".line"))`
)

// retained returns what the tab holds on to, whether or not it is in the document.
func (b *browser) retained() (nodes int64, heapMiB float64) {
	send(b, heapprofiler.CollectGarbage, cdp.Empty{})
	return send(b, memory.GetDOMCounters, cdp.Empty{}).Nodes, send(b, runtime.GetHeapUsage, cdp.Empty{}).UsedSize / (1 << 20)
}

func TestALargeChangeInABrowser(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	const maxNodes, maxHeapMiB = 5000, 20
	s := newSite(t, policy+"  capabilities: {apply: ask}\n")
	s.Put("rewritten.txt", numbered("old %d", 5000))
	s.Put("tall.txt", numbered("old %d"+strings.Repeat(" and so on", 5), 50000))
	agent := s.Serve()
	agent.Sh(`sed -i s/old/new/ rewritten.txt tall.txt; mkdir many; seq -f 'small %g' 30000 | split -l 10 -d -a 4 - many/f`)
	b := visit(t, s)
	loads := func(operation string) int { return strings.Count(b.requests.String(), "/api/"+operation+"\n") }

	b.see("#toolbar", "3,002 files+85,000−55,000")
	b.see(".plus", "small 1")
	assert.Less(t, loads("file"), 20, "only the files near the screen are loaded")

	// Every line of a file that was rewritten can be read.
	b.filterFor("rewritten")
	b.press("s")
	assert.Equal(t, "10000", b.eval(readAll))
	b.press("s")

	// What the page holds does not grow with what has been read.
	for _, part := range []struct {
		filter string
		stops  int
	}{{"many", 10}, {"tall", 19}} {
		b.filterFor(part.filter)
		most := b.eval(skim, part.stops)
		nodes, heap := b.retained()
		t.Logf("%s: at most %s elements; then %d nodes and %.1f MiB, after %d loads of files and %d of pages", part.filter, most, nodes, heap, loads("file"), loads("page"))
		assert.Equal(t, "true", b.eval(fmt.Sprint(most, " < ", maxNodes/2)))
		assert.Less(t, nodes, int64(maxNodes))
		assert.Less(t, heap, float64(maxHeapMiB))
	}
	b.press(kb.End)
	b.onScreen(".plus", "new 50000 ")
	assert.Equal(t, "false", b.eval(`[...document.querySelectorAll(".number")].some(e => e.scrollWidth > e.clientWidth)`), "each number fits")
	before := loads("page")
	b.eval(skim, 6)
	assert.Greater(t, loads("page"), before, "lines that were read earlier have been let go")

	// The reader's place and folds stay when a file is added, and after a look at a step.
	b.filterFor("f1500")
	b.click("#toolbar", "Remove the filter")
	b.press("jjok")
	b.eval(drawn)
	reading := b.await(place)
	agent.Sh("seq 100 > added-first.txt")
	b.see("#toolbar", "3,003 files")
	assert.Equal(t, reading, b.await(place))
	b.press("t", kb.ArrowDown)
	b.see(".step", "seq 100")
	b.press(kb.ArrowUp, kb.Escape)
	b.see("#toolbar", "3,003 files")
	assert.Equal(t, reading, b.await(place))
	b.see(card("many/f1502")+":not(.open)", "")

	// An approval for all of it is noticed from there, and so are its buttons.
	agent.Try("apply", nil).Refused(t, "approval_required")
	b.onScreen(".approval button", "Approve")
	b.onScreen("#waiting button", "1 approval")
	b.onScreen("#toolbar button", "Apply")
	assert.Equal(t, reading, b.await(place))
	saveScreenshots(b, "large")
}
