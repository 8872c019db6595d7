package docker

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"strings"
	"time"

	"github.com/docker/docker/client"
)

// An item is something to put in a container.
type item struct {
	tar.Header
	content io.Reader
}

func folderItem(name string, mode int64, uid, gid int) item {
	return item{Header: tar.Header{Typeflag: tar.TypeDir, Name: strings.TrimPrefix(name, "/") + "/", Mode: mode, Uid: uid, Gid: gid}}
}

func linkItem(name, target string) item {
	return item{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: strings.TrimPrefix(name, "/"), Linkname: target, Mode: 0o777}}
}

func archive(items []item) (io.Reader, error) {
	const block = 512
	var parts []io.Reader
	for _, it := range items {
		var header bytes.Buffer
		it.ModTime = time.Now()
		if err := tar.NewWriter(&header).WriteHeader(&it.Header); err != nil {
			return nil, err
		}
		parts = append(parts, &header)
		if it.content != nil {
			parts = append(parts, io.LimitReader(it.content, it.Size), bytes.NewReader(make([]byte, -it.Size&(block-1))))
		}
	}
	return io.MultiReader(append(parts, bytes.NewReader(make([]byte, 2*block)))...), nil
}

// put unpacks items in a folder of a container, in order, with the owners that they name. The client's
// own call cannot say copyUIDGID=false, without which Podman gives everything to the container's user.
func (p *Provider) put(ctx context.Context, id, folder string, items ...item) error {
	body, err := archive(items)
	if err != nil {
		return err
	}
	address, err := client.ParseHostURL(p.api.DaemonHost())
	if err != nil {
		return err
	}
	if address.Scheme == "unix" {
		address.Host = client.DummyHost
	}
	address.Scheme = "http"
	if p.endpoint.tls != nil {
		address.Scheme = "https"
	}
	address.Path = path.Join("/", address.Path, "v"+p.api.ClientVersion(), "containers", id, "archive")
	address.RawQuery = url.Values{"path": {folder}, "copyUIDGID": {"false"}}.Encode()
	request, err := http.NewRequestWithContext(ctx, http.MethodPut, address.String(), body)
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/x-tar")
	response, err := p.api.HTTPClient().Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if message, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorText)); response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", response.Status, bytes.TrimSpace(message))
	}
	return nil
}

// get returns the header of a path in a container, and up to limit bytes of its content.
func (p *Provider) get(ctx context.Context, id, name string, limit int64) (*tar.Header, []byte, error) {
	body, _, err := p.api.CopyFromContainer(ctx, id, name)
	if err != nil {
		return nil, nil, err
	}
	defer body.Close()
	files := tar.NewReader(body)
	header, err := files.Next()
	if err != nil {
		return nil, nil, err
	}
	content, err := io.ReadAll(io.LimitReader(files, limit))
	return header, content, err
}
