package pack

import (
	"bytes"
	"cmp"
	"context"
	"encoding/xml"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"sandbox-mcp/internal/support/errs"
)

const (
	s3Attempts    = 3
	s3DialTimeout = 5 * time.Second
	s3IdleTimeout = 30 * time.Second
	s3PartSize    = 16 << 20
	s3MaxError    = 64 << 10
	s3Form        = "s3://BUCKET[/PREFIX]?endpoint=URL&region=NAME"
)

// S3 is a [Bucket] in an S3 service. A draft is a nameless local file until it is sealed.
type S3 struct {
	client      minio.Core
	transport   *http.Transport
	keys        *refreshedKeys
	bucket      string
	prefix      string
	region      string
	scratch     string
	idleTimeout time.Duration // after which a connection is given up
}

// OpenS3 returns the packs beneath folder at an s3:// address, without connecting. Drafts are kept in
// the local folder scratch. For the keys, see [keyFinder.find].
func OpenS3(address, folder, scratch string) (*S3, error) {
	u, endpoint, err := parseS3(address)
	if err != nil {
		return nil, err
	}
	s := &S3{bucket: u.Host, prefix: strings.TrimPrefix(path.Join(u.Path, folder), "/") + "/", scratch: scratch, idleTimeout: s3IdleTimeout}
	s.region = cmp.Or(u.Query().Get("region"), os.Getenv("AWS_REGION"))
	host := strings.TrimSuffix(endpoint.Hostname(), ".cn")
	source, err := keyFinder{getenv: os.Getenv, region: s.region, onAmazon: strings.HasSuffix(host, ".amazonaws.com")}.find()
	if err != nil {
		return nil, errs.Unavailable.Errorf("cannot use the bucket %s: %w; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, "+
			"or give this process a role", s.bucket, err)
	}
	s.keys = &refreshedKeys{Provider: source, now: time.Now}
	secure := endpoint.Scheme == "https"
	if s.transport, err = minio.DefaultTransport(secure); err != nil {
		return nil, errs.Unavailable.Errorf("set up TLS for the bucket %s: %w", s.bucket, err)
	}
	s.transport.DialContext = s.dial
	s.client.Client, err = minio.New(endpoint.Host, &minio.Options{
		Creds: credentials.New(s.keys), Secure: secure, Region: s.region, Transport: strictNotFound{s.transport}, MaxRetries: s3Attempts,
	})
	if err != nil {
		return nil, errs.InvalidArgument.Errorf("store.blobs: %w; write %s", err, s3Form)
	}
	return s, nil
}

func (s *S3) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: s3DialTimeout}).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return watchedConn{conn, s.idleTimeout}, nil
}

// A watchedConn times out when it is idle, and not after a total time, since a pack may be of any size. Traffic in
// either direction extends both deadlines, because the transport waits for the answer all through an upload.
type watchedConn struct {
	net.Conn
	idleTimeout time.Duration
}

func (c watchedConn) Read(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.idleTimeout)) // A closed connection shows in the read.
	return c.Conn.Read(p)
}

func (c watchedConn) Write(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.idleTimeout)) // As above.
	return c.Conn.Write(p)
}

// strictNotFound turns a 404 that is not in S3's own words into a bad gateway. The client would take it for a missing pack
// or bucket, and the store would then report damage.
type strictNotFound struct{ http.RoundTripper }

func (t strictNotFound) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := t.RoundTripper.RoundTrip(request)
	if err != nil || response.StatusCode != http.StatusNotFound || request.Method == http.MethodHead {
		return response, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, s3MaxError))
	if err != nil {
		return nil, err
	}
	var answer minio.ErrorResponse
	if xml.Unmarshal(body, &answer) != nil || answer.Code == "" {
		response.StatusCode, body = http.StatusBadGateway, []byte("a 404 came from something other than S3, such as a proxy")
	}
	response.Body = io.NopCloser(bytes.NewReader(body))
	return response, nil
}

func parseS3(address string) (u, endpoint *url.URL, err error) {
	u, err = url.Parse(address)
	if err != nil || u.Scheme != "s3" || u.Host == "" || u.User != nil {
		return nil, nil, errs.InvalidArgument.Errorf("store.blobs is not of the form %s", s3Form)
	}
	options, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return nil, nil, errs.InvalidArgument.Errorf("store.blobs: %w; write %s", err, s3Form)
	}
	for name := range options {
		if name != "endpoint" && name != "region" {
			return nil, nil, errs.InvalidArgument.Errorf("store.blobs has the unknown option %q; write %s", name, s3Form)
		}
	}
	if !options.Has("endpoint") {
		return u, &url.URL{Scheme: "https", Host: "s3.amazonaws.com"}, nil
	}
	endpoint, err = url.Parse(options.Get("endpoint"))
	if err != nil || endpoint.Scheme != "http" && endpoint.Scheme != "https" || endpoint.Host == "" || strings.Trim(endpoint.Path, "/") != "" {
		return nil, nil, errs.InvalidArgument.Errorf("the endpoint in store.blobs must be http://HOST[:PORT] or https://HOST[:PORT]")
	}
	return u, endpoint, nil
}

func (s *S3) explain(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return errs.Unavailable.Errorf("cannot use the bucket %s at %s: %w; check store.blobs and the keys, or try again when it is back",
		s.bucket, s.client.EndpointURL().Host, err)
}

// Create implements [Bucket].
func (s *S3) Create(name string) (Draft, error) {
	file, err := os.CreateTemp(s.scratch, "draft-")
	if err != nil {
		return nil, diskError(err)
	}
	if err := os.Remove(file.Name()); err != nil {
		file.Close()
		return nil, diskError(err)
	}
	return s3Draft{File: file, s3: s, name: name}, nil
}

type s3Draft struct {
	*os.File
	s3   *S3
	name string
}

func (d s3Draft) Seal(ctx context.Context, size int64) error {
	return d.s3.put(ctx, d.name, d.File, size)
}

// Replace implements [Bucket].
func (s *S3) Replace(ctx context.Context, name string, content []byte) error {
	return s.put(ctx, name, bytes.NewReader(content), int64(len(content)))
}

func (s *S3) put(ctx context.Context, name string, content io.ReaderAt, size int64) error {
	upload := func() error {
		_, err := s.client.Client.PutObject(ctx, s.bucket, s.prefix+name, io.NewSectionReader(content, 0, size), size,
			minio.PutObjectOptions{PartSize: uint64(max(s3PartSize, size/9000))})
		return err
	}
	err := upload()
	if minio.ToErrorResponse(err).Code == minio.NoSuchBucket && s.Ping(ctx) == nil {
		err = upload()
	}
	return s.explain(ctx, err)
}

// Open implements [Bucket].
func (s *S3) Open(ctx context.Context, name string, start, length int64) (io.ReadCloser, error) {
	var options minio.GetObjectOptions
	if length <= 0 || options.SetRange(start, start+length-1) != nil {
		return http.NoBody, nil //nolint:nilerr // A range that cannot be asked for is empty.
	}
	body, _, _, err := s.client.GetObject(ctx, s.bucket, s.prefix+name, options)
	switch answer := minio.ToErrorResponse(err); {
	case answer.Code == minio.NoSuchKey:
		return nil, ErrMissing
	case answer.Code == minio.NoSuchBucket:
		return nil, fmt.Errorf("%w (%w)", s.explain(ctx, err), ErrNoBucket)
	case answer.StatusCode == http.StatusRequestedRangeNotSatisfiable:
		return http.NoBody, nil
	case err != nil:
		return nil, s.explain(ctx, err)
	}
	return classified{body, body, func(err error) error { return s.explain(ctx, err) }}, nil
}

// List implements [Bucket].
func (s *S3) List(ctx context.Context) (map[string]int64, error) {
	sizes := map[string]int64{}
	for object := range s.client.ListObjectsIter(ctx, s.bucket, minio.ListObjectsOptions{Prefix: s.prefix, Recursive: true}) {
		if object.Err == nil {
			sizes[strings.TrimPrefix(object.Key, s.prefix)] = object.Size
		} else if minio.ToErrorResponse(object.Err).Code != minio.NoSuchBucket {
			return nil, s.explain(ctx, object.Err)
		}
	}
	return sizes, ctx.Err()
}

// Remove implements [Bucket].
func (s *S3) Remove(ctx context.Context, name string) error {
	return s.explain(ctx, s.client.RemoveObject(ctx, s.bucket, s.prefix+name, minio.RemoveObjectOptions{}))
}

// Ping implements [Bucket]. It makes the bucket if there is none.
func (s *S3) Ping(ctx context.Context) error {
	exists, err := s.client.BucketExists(ctx, s.bucket)
	if err == nil && !exists {
		err = s.client.MakeBucket(ctx, s.bucket, minio.MakeBucketOptions{Region: s.region})
		if minio.ToErrorResponse(err).Code == minio.BucketAlreadyOwnedByYou {
			return nil
		}
	}
	return s.explain(ctx, err)
}

// Close implements [Bucket].
func (s *S3) Close() error {
	s.transport.CloseIdleConnections()
	return nil
}
