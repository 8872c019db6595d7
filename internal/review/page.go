package review

import (
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"strings"
)

// strictPolicy lets a document load nothing, be framed nowhere, and turn no string into markup.
const strictPolicy = "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; " +
	"require-trusted-types-for 'script'; trusted-types 'none'"

var (
	//go:embed page/index.html
	markup string
	//go:embed page/style.css
	style string
	//go:embed page/dom.js
	domScript string
	//go:embed page/diff.js
	diffScript string
	//go:embed page/lists.js
	listsScript string
	//go:embed page/app.js
	appScript string
)

// page serves one document with its style and script inside, so that no other request needs the token in
// its address. The policy names the two by their hashes.
func page() http.HandlerFunc {
	script := domScript + diffScript + listsScript + appScript
	document := strings.NewReplacer(
		"<!-- style -->", "<style>"+style+"</style>",
		"<!-- script -->", `<script type="module">`+script+"</script>",
	).Replace(markup)
	policy := fmt.Sprintf("%s; style-src %s; script-src %s; connect-src 'self'; img-src data:", strictPolicy, hashSource(style), hashSource(script))
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Security-Policy", policy)
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		_, _ = io.WriteString(w, document) // This fails only if the browser has gone.
	}
}

func hashSource(content string) string {
	sum := sha256.Sum256([]byte(content))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}
