package guest

import (
	"errors"
	"net"
)

// Without namespaces there is no isolation to uphold.

func hideProcess() error { return nil }

func isolateProcess() (adopts bool, err error) { return false, nil }

func outsidePeer(*net.UnixConn) (int, error) {
	return 0, errors.New("refused: a guarded guest needs Linux")
}

func hasOtherProcesses(map[int]bool) bool { return false }
