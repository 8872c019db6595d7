package docker

import (
	"context"
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/docker/docker/api/types/image"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// No test here may make the engine pull. Each image is built on busybox, or is another name for it.

const withNoImage = e2e.OpenPolicy + "provider: docker\n"

// The engine refuses a prune while another runs.
var pruning sync.Mutex

// removeImages removes, after the world's sandboxes, the images that have a label.
func removeImages(t *testing.T) (label string) {
	docker, label := testenv.NeedProgram(t, "docker"), "test="+rand.Text()
	t.Cleanup(func() {
		pruning.Lock()
		defer pruning.Unlock()
		said, err := exec.Command(docker, "image", "prune", "--all", "--force", "--filter", "label="+label).CombinedOutput()
		assert.NoError(t, err, "%s", said)
	})
	return label
}

func TestADevcontainerIsBuiltOnceTrusted(t *testing.T) {
	testenv.NeedEnv(t, "DOCKER_HOST")
	label := removeImages(t)
	w := newWorld(t, withNoImage)
	const token = "ghp_0123456789abcdefghijABCDEFGHIJ"
	w.Configure(withNoImage + "workspace: {env: {MINE: user}, setup: ['echo own >> log'], secrets: {S: {file: " + w.Put("secret", "a secret of mine") + "}}}")
	w.Env = append(w.Env, "WHO=it's me", "API_TOKEN="+token)
	dockerfile := "FROM " + busybox + " AS dev\nLABEL " + label + "\nARG V_TOKEN\nENV FROM_IMAGE=image\nCOPY . /context\n" +
		"RUN echo dev:x:1234:1234::/home/dev:/bin/sh >>/etc/passwd && echo $V_TOKEN >/built\n"
	w.Put(".devcontainer/Dockerfile", dockerfile+"FROM dev\nRUN false\n")
	w.Put(".dockerignore", "big\n!big/kept\n")
	w.Put("big/kept", "")
	w.Put("big/dropped", "")
	w.Put(".devcontainer/devcontainer.json", "\ufeff{ // as Windows saves it\r\n"+`
		"build": {"dockerfile": "Dockerfile", "context": "..", "target": "dev", "args": {"V_TOKEN": "one"}},
		"remoteUser": "dev",
		"containerEnv": {"MINE": "file", "TOKEN": "${localEnv:API_TOKEN}"},
		"remoteEnv": {"PATH": "${containerEnv:PATH}:/more", "SEEN": "${containerEnv:FROM_IMAGE}"},
		"initializeCommand": "touch `+w.Path("ran")+`",
		"onCreateCommand": "echo first >> log; cd /; exit",
		"postCreateCommand": ["sh", "-c", "echo \"$0\" >> log", "${localEnv:WHO}"],
		"privileged": true,
	}`)

	server := w.Serve()
	server.Try("exec", e2e.Args{"command": "true"}).Refused(t, "denied", "a build of Dockerfile", "API_TOKEN, WHO", "sandbox-mcp trust")
	assert.Contains(t, w.Try("doctor").Stdout, "sandbox-mcp trust")
	assert.Contains(t, w.Try("trust").Stderr, "COPY . /context", "the Dockerfile is shown")
	w.Run("trust", "--yes")
	first := server.Exec(`echo $(id -u) $(cat /built log) $MINE $SEEN $PATH; cd /context; echo $(find . -type f | sort); echo $TOKEN`)
	lines := strings.Split(first.Stdout, "\n")
	assert.Regexp(t, "^1234 one first it's me own user image /bin:/more", lines[0])
	assert.Equal(t, "./.devcontainer/Dockerfile ./.devcontainer/devcontainer.json ./big/kept", lines[1])
	assert.NotEmpty(t, lines[2])
	assert.NotContains(t, first.Stdout, token)
	assert.Contains(t, first.Text, "devcontainer.json builds it (ignored there: initializeCommand, privileged)")
	assert.NoFileExists(t, w.Path("ran"))
	server.Sh("echo work > work")
	server.Process.Close()

	// Neither an untrusted change nor a broken build puts the work out of reach.
	check := func(built, notice string) {
		t.Helper()
		exit := w.Try("exec", "--", "cat /built work")
		assert.Equal(t, built+"\nwork\n", exit.Stdout)
		assert.Contains(t, exit.Stderr, notice)
	}
	w.Put(".devcontainer/Dockerfile", dockerfile+"RUN echo no such thing; false\n")
	check("one", "Dockerfile has changed since it was trusted")
	assert.Equal(t, "<>\n", w.Run("exec", "--", `echo "<$TOKEN>"`), "the host's variables go with the trust")
	assert.Contains(t, w.Try("create", "other").Stderr, "sandbox-mcp trust")
	w.Run("fork", "twin")
	assert.Equal(t, "one\n", w.Run("exec", "--sandbox", "twin", "--", "cat /built"), "a fork has its parent's image")
	w.Run("trust", "--yes")
	check("one", "sandbox-mcp stop")
	w.Run("stop")
	check("one", "no such thing")
	w.Put(".devcontainer/Dockerfile", dockerfile+"RUN echo two >/built\n")
	w.Run("trust", "--yes")
	w.Run("stop")
	check("two", "rebuilt")
}

func TestADevcontainerOfAnImageNeedsNoTrust(t *testing.T) {
	testenv.NeedEnv(t, "DOCKER_HOST")
	label, name := removeImages(t), "localhost/labelled:"+strings.ToLower(rand.Text())
	w := newWorld(t, withNoImage)
	build := exec.Command("docker", "build", "--tag", name, "-")
	build.Stdin = strings.NewReader("FROM " + busybox + "\nLABEL " + label + ` devcontainer.metadata='[{"remoteUser": "root"}, {"remoteUser": "nobody"}]'`)
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)

	w.Put(".devcontainer.json", `{"image": "`+name+`", "postCreateCommand": "sudo true"}`)
	assert.Contains(t, w.Try("exec", "--", "true").Stderr, "step 1 of the set-up")
	w.Put(".devcontainer.json", `{"image": "`+name+`", "containerEnv": {"A": "a"}, "postCreateCommand": "echo $A > made"}`)
	assert.Equal(t, "nobody a\n", w.Run("exec", "--", "echo $(id -un) $(cat made)"))
	w.Put(".devcontainer.json", `{"dockerComposeFile": "compose.yaml"}`)
	w.Run("stop")
	exit := w.Try("exec", "--", "id -un")
	assert.Equal(t, "nobody\n", exit.Stdout, "a file that cannot be followed does not put the work out of reach")
	assert.Contains(t, exit.Stderr, "dockerComposeFile")
	w.Configure(inDocker)
	assert.Equal(t, "root\n", w.Run("exec", "--", "echo $(id -un) $A"), "with an image, the file is not used")
}

func TestAChosenImageChangesOnlyAfterAStop(t *testing.T) {
	w, p := newWorld(t, withNoImage+"lifecycle: {policy: persistent}"), open(t, Options{})
	// No real Go has these versions, so the names hide no image of the engine's.
	for _, name := range []string{"golang:1.998-trixie", "golang:1.999-trixie"} {
		require.NoError(t, p.api.ImageTag(t.Context(), busybox, name))
		t.Cleanup(func() { _, _ = p.api.ImageRemove(context.Background(), name, image.RemoveOptions{Force: true}) })
	}
	w.Put("go.mod", "module x\ngo 1.998\n")
	const why = "golang:1.998-trixie, because go.mod asks for Go 1.998"
	assert.Contains(t, w.Run("doctor"), why)
	server := w.Serve()
	assert.Contains(t, server.Exec("echo work > work; echo here > /tmp/mark").Text, why)
	server.Call("exec", e2e.Args{"command": "sleep 600", "background": true})
	server.Process.Close()
	info := w.Try("info")
	assert.Contains(t, info.Stdout+info.Stderr, why)

	w.Put("go.mod", "module x\ngo 1.999\n")
	exit := w.Try("exec", "--", "pidof sleep >/dev/null && cat /tmp/mark")
	assert.Equal(t, "here\n", exit.Stdout)
	assert.Contains(t, exit.Stderr, "keeps the image golang:1.998-trixie")

	// The files now give another key, so only its labels lead to it.
	require.NoError(t, os.RemoveAll(filepath.Join(w.State, "store")))
	assert.Equal(t, "here\n", w.Run("exec", "--", "cat /tmp/mark"))

	w.Run("stop")
	exit = w.Try("exec", "--", "test ! -e /tmp/mark && cat work")
	assert.Equal(t, "work\n", exit.Stdout)
	assert.Contains(t, exit.Stderr, "The image is golang:1.999-trixie")
}
