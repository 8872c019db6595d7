package workspace

import (
	"context"
	"encoding/json"
	"net"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/fileid"
	"sandbox-mcp/internal/support/sockets"
)

// The first scan of a project looks at every file, while a process that watches the project looks only at what had
// events. So one of the processes that have scanned a project answers on a socket in the cache folder, and a process
// that has not scanned it asks there for its fingerprint. Each answer comes from a scan that began after the question.
// Without an answer, the asker scans by itself.

// answerTimeout is how long to wait for a process that may be busy or suspended.
const answerTimeout = 500 * time.Millisecond

// A scanQuestion is answered only by a process that would put the same one.
type scanQuestion struct {
	Version int
	Folder  fileid.ID // the same path can be another folder in another mount namespace
	Rules   tree.Hash
}

type scanAnswer struct {
	Fingerprint tree.Hash
	EnvFiles    [][]byte // paths, which need not be UTF-8
}

func (p *Project) question(rules folder.Rules) scanQuestion {
	return scanQuestion{Version: fingerprintVersion, Folder: fileid.Of(p.path), Rules: hashOf(rules)}
}

func (p *Project) socketFile() string { return p.cacheFile(p.path) + ".socket" }

// askForFingerprint gets the project's fingerprint from another process. The caller holds p.mu.
func (p *Project) askForFingerprint(ctx context.Context, rules folder.Rules) (_ tree.Hash, ok bool) {
	conn, err := sockets.Dial(ctx, p.socketFile())
	if err != nil {
		return tree.Hash{}, false
	}
	defer conn.Close()
	var answer scanAnswer
	if conn.SetDeadline(time.Now().Add(answerTimeout)) != nil ||
		json.NewEncoder(conn).Encode(p.question(rules)) != nil || json.NewDecoder(conn).Decode(&answer) != nil {
		return tree.Hash{}, false
	}
	var paths []string
	for _, path := range answer.EnvFiles {
		paths = append(paths, string(path))
	}
	p.sharedEnvFiles.Store(&paths)
	return answer.Fingerprint, true
}

// SharedEnvFiles returns the paths of the .env files in the last scan that another process made for this one.
func (p *Project) SharedEnvFiles() []string {
	if paths := p.sharedEnvFiles.Load(); paths != nil {
		return slices.Clone(*paths)
	}
	return nil
}

// A scanServer answers the questions of other processes, one at a time.
type scanServer struct {
	project  *Project
	lock     *os.File // held for as long as it answers
	listener net.Listener
	envFiles folder.Finder
	cancel   context.CancelFunc
	done     chan struct{}
}

// shareScans starts to answer, unless some process does already. The caller holds p.mu.
func (p *Project) shareScans() {
	if p.server != nil || p.closed || p.cache == "" {
		return
	}
	lock, err := p.openCacheFile(".lock")
	if err != nil {
		return
	}
	s := &scanServer{project: p, lock: lock, done: make(chan struct{})}
	if err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
		s.listener, err = sockets.Listen(p.socketFile())
	}
	if err != nil {
		_ = lock.Close() // Nothing was written.
		return
	}
	var ctx context.Context
	ctx, s.cancel = context.WithCancel(context.Background())
	p.server = s
	go s.serve(ctx)
}

func (s *scanServer) serve(ctx context.Context) {
	defer close(s.done)
	// The lock is given up explicitly, because a child between fork and exec has a copy of the descriptor.
	defer s.lock.Close()
	defer unix.Flock(int(s.lock.Fd()), unix.LOCK_UN) //nolint:errcheck // closing gives it up too
	defer s.listener.Close()
	for {
		conn, err := s.listener.Accept()
		if err != nil {
			return
		}
		var question scanQuestion
		if conn.SetDeadline(time.Now().Add(answerTimeout)) == nil && json.NewDecoder(conn).Decode(&question) == nil {
			if answer, ok := s.answer(ctx, question); ok {
				_ = json.NewEncoder(conn).Encode(answer) // The asker then scans by itself.
			}
		}
		_ = conn.Close() // Likewise.
	}
}

func (s *scanServer) answer(ctx context.Context, question scanQuestion) (answer scanAnswer, ok bool) {
	p := s.project
	p.mu.Lock()
	defer p.mu.Unlock()
	// A scan under other rules would end the watching.
	if question != p.question(p.rules) {
		return answer, false
	}
	fingerprint, scan, err := p.scanForFingerprint(ctx, p.rules)
	if err != nil {
		return answer, false
	}
	answer.Fingerprint = fingerprint
	for _, path := range envfile.Find(&s.envFiles, scan) {
		answer.EnvFiles = append(answer.EnvFiles, []byte(path))
	}
	return answer, true
}

// stopSharing ends the answers for good. The caller must not hold p.mu, which an answer may be waiting for.
func (p *Project) stopSharing() {
	p.mu.Lock()
	s := p.server
	p.server, p.closed = nil, true
	p.mu.Unlock()
	if s != nil {
		s.cancel()
		_ = s.listener.Close() // It may be closed already.
		<-s.done
	}
}
