package preview

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestABrowsersOtherCookiesStayOut(t *testing.T) {
	_, url := open(t, Target{Sandbox: "a", Port: application(t), Dial: throughGuest(t)})
	own := ownName("a") + strings.TrimPrefix(url, "http://127.0.0.1")
	assert.NotEqual(t, ownName("a"), ownName("b"))

	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url+"/a%2Fb?x=1", nil)
	require.NoError(t, err)
	request.Header.Set("Sec-Fetch-Dest", "document")
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	require.NoError(t, err)
	defer response.Body.Close()
	assert.Equal(t, "http://"+own+"/a%2Fb?x=1", response.Header.Get("Location"))

	shared := fetch(t, url, "", "Sec-Fetch-Dest", "empty", "Cookie", "other=secret")
	assert.Equal(t, http.StatusOK, shared.status)
	assert.NotContains(t, shared.body, "secret")
	assert.Empty(t, shared.header["Set-Cookie"])

	apart := fetch(t, url, "", "Host", own, "Sec-Fetch-Dest", "empty", "Cookie", "app=1")
	assert.Contains(t, apart.body, "|app=1|")
	assert.Equal(t, []string{"app=1"}, apart.header["Set-Cookie"])
}
