package review_test

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/storage"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

var screenshots = flag.String("screenshots", "", "write pictures of the page to this folder")

// visit opens a site's page. At the end it checks that the page threw nothing and fetched from nowhere else.
func visit(t *testing.T, s *site) *browser {
	b := startBrowser(t)
	// An earlier test may have had the same port.
	send(b, storage.ClearDataForOrigin, storage.ClearDataForOriginParams{Origin: "http://" + s.url.Host, StorageTypes: "local_storage"})
	b.open(s.url.String())
	t.Cleanup(func() {
		assert.Empty(t, b.problems.String())
		for address := range strings.Lines(b.requests.String()) {
			assert.True(t, strings.HasPrefix(address, "http://"+s.url.Host+"/") || strings.HasPrefix(address, "data:"), address)
		}
	})
	return b
}

func saveScreenshots(b *browser, name string) {
	if *screenshots == "" {
		return
	}
	for _, scheme := range []string{"dark", "light"} {
		require.NoError(b.t, os.WriteFile(filepath.Join(*screenshots, name+"-"+scheme+".png"), b.screenshot(scheme), 0o644))
	}
}

// card returns the selector of a file's card.
func card(path string) string { return `.file[aria-label="` + path + `"]` }

// agree answers the open question from the keyboard.
func (b *browser) agree(question string) {
	b.t.Helper()
	b.see("dialog h2", question)
	require.Equal(b.t, "Cancel", b.focused())
	b.press(kb.Tab, kb.Enter)
}

// told waits for the message that ends an action.
func (b *browser) told(tone, message string) {
	b.t.Helper()
	b.see("body:not(.busy) .toast."+tone, message)
}

// TestScreenshot stages the picture in the documentation.
func TestScreenshot(t *testing.T) {
	if *screenshots == "" {
		t.Skip("give -screenshots FOLDER")
	}
	s := newSite(t, policy)
	s.Put("shop/cart.py", `"""What a customer is about to buy."""

from dataclasses import dataclass


@dataclass
class Item:
    name: str
    price: int
    quantity: int = 1


def total(items, discount=0):
    """Return the price in cents."""
    cents = sum(item.price for item in items)
    return cents - discount
`)
	s.Put("shop/util.py", "def dollars(cents):\n    return f\"${cents / 100:.2f}\"\n")
	s.Put("tests/test_cart.py", `import unittest

from shop.cart import Item, total


class Total(unittest.TestCase):
    def test_quantity(self):
        self.assertEqual(total([Item("tea", 250, 2)]), 500)
`)
	s.Commit("start")
	const test = "python3 -B -m unittest tests/*.py"
	s.Git("config", "user.name", "Agent")
	s.Git("config", "user.email", "agent@example.com")
	agent := s.Serve()
	agent.Exec(test)
	agent.Call("edit", e2e.Args{"path": "shop/cart.py", "old_text": "item.price", "new_text": "item.price * item.quantity"})
	agent.Sh("git commit -am 'Count each item by its quantity'")
	agent.Try("exec", e2e.Args{"command": "sudo pip install pytest"})
	agent.Call("edit", e2e.Args{"path": "shop/cart.py", "old_text": "cents - discount", "new_text": "max(cents - discount, 0)"})
	agent.Call("edit", e2e.Args{"path": "tests/test_cart.py", "old_text": "500)\n", "new_text": `500)

    def test_never_negative(self):
        self.assertEqual(total([], discount=100), 0)
`})
	agent.Sh("git mv shop/util.py shop/money.py")
	agent.Sh(test)
	agent.Sh("git commit -am 'Never let a discount make the total negative'")
	agent.Try("exec", e2e.Args{"command": "git push origin main"})
	s.Run("fork", "experiment")

	b := visit(t, s)
	b.resize(1400, 940)
	b.see(".plus .hljs-title", "test_never_negative")
	b.see("#approvals:not(.settling)", "git push")
	saveScreenshots(b, "ui")
	b.resize(420, 900)
	b.gone("#files", "")
	saveScreenshots(b, "narrow")
}
