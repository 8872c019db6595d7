package guest

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
)

// maxRefusal is how much of the proxy's reason for a refusal is shown.
const maxRefusal = 4 << 10

// connectCommand joins its standard input and output to a host and port, through the proxy. It is ssh's ProxyCommand.
func connectCommand(args []string) error {
	if len(args) != 2 {
		return errUsage
	}
	proxy, err := url.Parse(os.Getenv("ALL_PROXY"))
	if err != nil || proxy.Host == "" {
		return fmt.Errorf("cannot reach %s, since ALL_PROXY does not name the sandbox's proxy; leave that variable as the sandbox sets it", args[0])
	}
	conn, err := net.Dial("tcp", proxy.Host)
	if err != nil {
		return err
	}
	defer conn.Close()
	target := net.JoinHostPort(args[0], args[1])
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: target}, Host: target}
	if err := request.Write(conn); err != nil {
		return err
	}
	answer := bufio.NewReader(conn)
	response, err := http.ReadResponse(answer, request) //nolint:bodyclose // what follows the header is the tunnel
	if err != nil {
		return fmt.Errorf("ask the proxy for %s: %w", target, err)
	}
	if response.StatusCode != http.StatusOK {
		reason, _ := io.ReadAll(io.LimitReader(response.Body, maxRefusal))
		return fmt.Errorf("%s: %s", response.Status, strings.TrimSpace(string(reason)))
	}
	// Reading standard input cannot be interrupted, so this goroutine ends with the process.
	go func() {
		_, _ = io.Copy(conn, os.Stdin)
		_ = conn.(*net.TCPConn).CloseWrite()
	}()
	_, err = io.Copy(os.Stdout, answer)
	return err
}
