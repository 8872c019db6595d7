package guest

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/fxamacker/cbor/v2"
)

// Settings are what `guest start` is told, in an environment that a program of the user's has made.
type Settings struct {
	Name string // of the guest's abstract socket, and of its subfolder

	// Root is the workspace's path. It is empty if the environment may share its files with a person, whose project may
	// be at that path. The workspace and the home folder are then in the guest's own folder.
	Root string

	Digest string // see [Options.Hashed]
	Linger bool
	PIDs   int64
	Notes  []string
}

// Encode returns the settings as one word that needs no quotes in any shell.
func (s Settings) Encode() string {
	encoded, _ := cbor.Marshal(s) // It holds nothing that could fail.
	return base64.RawURLEncoding.EncodeToString(encoded)
}

func decodeSettings(word string) (s Settings, _ error) {
	encoded, err := base64.RawURLEncoding.DecodeString(word)
	if err != nil {
		return s, err
	}
	mode, err := cbor.DecOptions{UTF8: cbor.UTF8DecodeInvalid}.DecMode() // Paths may hold any bytes.
	if err != nil {
		return s, err
	}
	err = mode.Unmarshal(encoded, &s)
	return s, err
}

// startCommand is serveCommand for an environment in which nothing has been prepared.
func startCommand(args []string) error {
	if len(args) != 2 || !filepath.IsAbs(args[1]) {
		return errUsage
	}
	settings, err := decodeSettings(args[0])
	if err != nil {
		return errUsage
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: "@" + settings.Name})
	if err != nil {
		return err
	}
	options, err := settings.prepare(filepath.Join(args[1], settings.Name))
	if err != nil {
		reportToHost(listener, err)
		return err
	}
	options.Listener = listener
	return Run(options)
}

// reportToHost gives an error to the first connection, since nobody may read the guest's standard error.
func reportToHost(listener *net.UnixListener, failure error) {
	deadline := time.Now().Add(firstConnectionTimeout)
	_ = listener.SetDeadline(deadline)
	if conn, err := listener.Accept(); err == nil {
		_ = conn.SetDeadline(deadline)
		_, _ = fmt.Fprintln(conn, failure)
		_, _ = io.Copy(io.Discard, conn) // An exit would end the relay before it has passed that on.
		_ = conn.Close()
	}
}

// prepare makes the folders, and sets HOME.
func (s Settings) prepare(folder string) (Options, error) {
	options := Options{
		Root: s.Root, State: filepath.Join(folder, "state"), Linger: s.Linger, PIDs: s.PIDs, Notes: s.Notes,
		Secret: s.Digest, Hashed: true, Guarded: os.Getpid() == 1, CloseParents: s.Root != "",
	}
	if home := os.Getenv("HOME"); s.Root == "" || !filepath.IsAbs(home) || home == "/" {
		if err := os.Setenv("HOME", filepath.Join(folder, "home")); err != nil {
			return options, err
		}
	}
	if s.Root == "" {
		options.Root = filepath.Join(folder, "workspace")
	}
	if _, err := os.Stat(options.State); !errors.Is(err, fs.ErrNotExist) {
		return options, err
	}

	if entries, _ := os.ReadDir(options.Root); len(entries) > 0 {
		return options, fmt.Errorf("%s is not empty in the new environment, so it may be the real project; "+
			"remove command.isolated, or set workspace.root to another path", options.Root)
	}
	// Podman makes a container's root folder read-only, which stops a root user who has no capabilities.
	if top, err := os.Stat("/"); err == nil && os.Getpid() == 1 && os.Chmod("/", top.Mode()|0o200) == nil {
		defer os.Chmod("/", top.Mode()) //nolint:errcheck // It has just worked.
	}
	err := errors.Join(os.MkdirAll(folder, 0o700), os.MkdirAll(os.Getenv("HOME"), 0o700), os.MkdirAll(options.Root, 0o755))
	if err != nil {
		return options, fmt.Errorf("%s; run the guest as a user who may make these folders, or set workspace.root", strings.ReplaceAll(err.Error(), "\n", ", "))
	}
	if s.Root != "" {
		_ = os.Symlink(s.Root, "/workspace") // It is the workspace itself, or the image has one.
	}
	return options, os.Mkdir(options.State, 0o700)
}
