package guest

import (
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/wire"
)

const (
	secretTimeout = 30 * time.Second

	unknownPeerNote = "This runtime does not say who connects to the guest, so only a secret keeps commands from it, and gVisor lets them read that."
)

// errUnknownPeer is no reason to refuse a connection that gives the secret.
var errUnknownPeer = errors.New("refused: this runtime does not say which process is connecting")

// readSecretVariable moves [wire.SecretVariable] from the environment, which commands inherit, into the options. The
// state is then in the folder that has the secret as its name. The guest refers to that folder by a descriptor, so that
// no error message reveals the name.
func readSecretVariable(options *Options) error {
	options.Secret = os.Getenv(wire.SecretVariable)
	if options.Secret == "" {
		return nil
	}
	fd, err := unix.Open(filepath.Join(options.State, options.Secret), unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open the state in %s: %w", options.State, err)
	}
	options.State = fmt.Sprint("/proc/self/fd/", fd)
	return os.Unsetenv(wire.SecretVariable)
}

// awaitSecret reads the bytes with which a host starts its stream, if the guest has a secret.
func awaitSecret(conn net.Conn, secret string, hashed bool) error {
	if secret == "" {
		return nil
	}
	given := make([]byte, len(secret))
	_ = conn.SetReadDeadline(time.Now().Add(secretTimeout))
	_, err := io.ReadFull(conn, given)
	if hashed {
		given = fmt.Appendf(nil, "%x", sha256.Sum256(given))
	}
	if err != nil || subtle.ConstantTimeCompare(given, []byte(secret)) != 1 {
		return errors.New("refused: only the host may connect to the guest")
	}
	return conn.SetReadDeadline(time.Time{})
}
