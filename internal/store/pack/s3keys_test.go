package pack

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/errs"
)

const profiles = `
[profile keys]
aws_access_key_id = profile-key
aws_secret_access_key = secret
[profile role]
role_arn = arn:role
source_profile = keys
external_id = outside
[profile chained]
role_arn = arn:chained
source_profile = role
[profile machine]
role_arn = arn:role
credential_source = Ec2InstanceMetadata
[profile loop]
role_arn = arn:role
source_profile = loop
[profile mfa]
role_arn = arn:role
source_profile = keys
mfa_serial = device
`

func homeWithProfiles(t *testing.T, config string) string {
	t.Helper()
	home := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(home, ".aws"), 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(home, ".aws", "config"), []byte(config), 0o600))
	return home
}

func describeSource(source credentials.Provider) string {
	switch source := source.(type) {
	case *credentials.Static:
		return "variables"
	case *credentials.FileAWSCredentials:
		return "profile " + source.Profile
	case *assumedRole:
		return source.Options.RoleARN + " from " + describeSource(source.source)
	case *credentials.IAM:
		return "service " + source.Endpoint
	}
	return "unknown"
}

// This only asks for the decision. No source is used, so nothing is contacted.
func TestWhereKeysComeFrom(t *testing.T) {
	t.Parallel()
	const metadata = "service " + credentials.DefaultIAMRoleEndpoint
	for _, c := range []struct {
		variables, config string
		onAmazon          bool
		want              string
	}{
		{"", "", true, metadata},
		{"", "[default]\nregion = here", true, metadata},
		{"", "", false, "there are no keys"},
		{"AWS_EC2_METADATA_DISABLED=true", "", true, "there are no keys"},
		{"AWS_ACCESS_KEY_ID=a AWS_SECRET_ACCESS_KEY=b AWS_PROFILE=keys", profiles, true, "variables"},
		{"AWS_ACCESS_KEY_ID=a", "", true, "only one of the two variables with the keys is set, or neither"},
		{"AWS_WEB_IDENTITY_TOKEN_FILE=/token", "", true, "service https://sts.here.amazonaws.com"},
		{"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=/keys", "", true, "service "},
		{"", "[default]\ncredential_process = get keys", true, "profile default"},
		{"AWS_PROFILE=chained", profiles, true, "arn:chained from arn:role from profile keys"},
		{"AWS_PROFILE=machine", profiles, false, "arn:role from " + metadata},
		{"AWS_PROFILE=mistyped", profiles, true, `there are no keys in the profile "mistyped"`},
		{"AWS_PROFILE=mfa", profiles, true, `the profile "mfa" needs an MFA code, for which nobody can be asked`},
		{"AWS_PROFILE=loop", profiles, true, `the role of the profile "loop" cannot be assumed: the profile "loop" is its own source_profile, and has no keys`},
		{"", "[default]\nrole_arn = a\nsource_profile = b", true, `the role of the profile "default" cannot be assumed: there are no keys in the profile "b"`},
	} {
		variables := map[string]string{"HOME": homeWithProfiles(t, c.config)}
		for variable := range strings.FieldsSeq(c.variables) {
			name, value, _ := strings.Cut(variable, "=")
			variables[name] = value
		}
		source, err := keyFinder{getenv: func(name string) string { return variables[name] }, region: "here", onAmazon: c.onAmazon}.find()
		got := describeSource(source)
		if err != nil {
			got = err.Error()
		}
		assert.Equal(t, c.want, got, "%+v", c)
	}
}

// A keyService stands in for a bucket, and for each service that gives out a role's keys. They last an hour.
type keyService struct {
	mu     sync.Mutex
	now    time.Time
	down   bool
	issued int
	asked  string // how the last keys were asked for
	used   string // how the bucket's last request was signed
}

func (k *keyService) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case strings.HasPrefix(r.URL.Path, "/bucket"):
		k.used = r.Header.Get("Authorization") + r.Header.Get("X-Amz-Security-Token")
		return
	case k.down:
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	case r.URL.Path == credentials.TokenPath, r.URL.Path == credentials.DefaultIAMSecurityCredsPath:
		fmt.Fprint(w, "name")
		return
	}
	_ = r.ParseForm()
	k.issued++
	k.asked = fmt.Sprint(r.URL.Path, r.Form, r.Header.Get("Authorization"))
	format := `{"Code": "Success", "AccessKeyId": "key-%d", "SecretAccessKey": "s", "Token": "session", "Expiration": "%s"}`
	if action := r.Form.Get("Action"); action != "" {
		format = strings.ReplaceAll(`<ACTIONResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><ACTIONResult><Credentials>
			<AccessKeyId>key-%d</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>session</SessionToken>
			<Expiration>%s</Expiration></Credentials></ACTIONResult></ACTIONResponse>`, "ACTION", action)
	}
	fmt.Fprintf(w, format, k.issued, k.now.Add(time.Hour).Format(time.RFC3339))
}

func (k *keyService) locked(do func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	do()
}

// clearVariables leaves none that could lead to a real service.
func clearVariables(t *testing.T) {
	t.Helper()
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
}

func TestARolesKeysAreRefreshed(t *testing.T) {
	home := homeWithProfiles(t, profiles)
	token := filepath.Join(home, "token")
	require.NoError(t, os.WriteFile(token, []byte("pod-token"), 0o600))
	for variables, asked := range map[string]string{
		"AWS_PROFILE=role": `ExternalId:\[outside\] RoleArn:\[arn:role\].*Credential=profile-key/`,
		"AWS_ROLE_ARN=arn:pod AWS_WEB_IDENTITY_TOKEN_FILE=TOKEN_PATH":                                   `RoleArn:\[arn:pod\].*WebIdentityToken:\[pod-token\]`,
		"AWS_CONTAINER_CREDENTIALS_FULL_URI=MOCK/pod AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=TOKEN_PATH": `^/pod.*pod-token`,
		"AWS_EC2_METADATA_SERVICE_ENDPOINT=MOCK":                                                        `security-credentials/name`,
	} {
		t.Run(variables, func(t *testing.T) {
			service := &keyService{now: time.Now()}
			server := httptest.NewServer(service)
			defer server.Close()
			clearVariables(t)
			t.Setenv("HOME", home)
			t.Setenv("AWS_ENDPOINT_URL_STS", server.URL)
			for variable := range strings.FieldsSeq(variables) {
				name, value, _ := strings.Cut(variable, "=")
				t.Setenv(name, strings.NewReplacer("MOCK", server.URL, "TOKEN_PATH", token).Replace(value))
			}
			bucket, err := OpenS3("s3://bucket?region=here&endpoint="+server.URL, "packs", t.TempDir())
			require.NoError(t, err)
			defer bucket.Close()
			bucket.keys.now = func() time.Time { return service.now }
			after := func(passed time.Duration, down bool) (used string, err error) {
				service.locked(func() { service.now, service.down = service.now.Add(passed), down })
				err = bucket.Ping(t.Context())
				service.locked(func() { used = service.used })
				return used, err
			}
			for _, step := range []struct {
				passed time.Duration
				down   bool
				key    string
			}{{0, false, "key-1"}, {20 * time.Minute, false, "key-1"}, {20 * time.Minute, false, "key-2"}, {40 * time.Minute, true, "key-2"}} {
				used, err := after(step.passed, step.down)
				require.NoError(t, err)
				assert.Regexp(t, "Credential="+step.key+"/.*session$", used)
			}
			_, err = after(time.Hour, true)
			require.ErrorIs(t, err, errs.Unavailable)
			used, err := after(0, false)
			require.NoError(t, err)
			assert.Contains(t, used, "key-3")
			service.locked(func() { assert.Regexp(t, asked, service.asked) })
		})
	}
}
